"""`asyncmon report`: its options, for runs and for saved benchmark results."""
