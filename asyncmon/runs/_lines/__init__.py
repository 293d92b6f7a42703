"""From the samples of stacks to lines: where the time goes, and what it waits for."""
