"""Samples, the windows that gather them, and the summaries that come out."""
