"""`asyncmon run`: a script inside `track`, with timers that it did not have to write."""
