"""Where each process of a run is now: taking that down, reading it, and finding a hang in it."""
