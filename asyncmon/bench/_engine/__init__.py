"""One benchmark run, from its checks to its stats."""
