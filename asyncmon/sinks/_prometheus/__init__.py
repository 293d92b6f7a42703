"""A bus's totals for Prometheus."""
