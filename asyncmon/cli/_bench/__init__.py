"""`asyncmon bench` and `asyncmon compare`: from words to a benchmark, and from results to text."""
