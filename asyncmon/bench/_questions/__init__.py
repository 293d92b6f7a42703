"""Questions that take several runs: sweeps, capacity and comparisons."""
