"""The sketch of many samples, its arithmetic, and what can be inferred from it."""
