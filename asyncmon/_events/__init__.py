"""Events, and the ways in which they reach handlers."""
