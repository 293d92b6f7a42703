"""One series' samples, from being recorded to a closed window."""
