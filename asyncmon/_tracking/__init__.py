"""Writing a run: `track`, its attempts, and each process's log."""
