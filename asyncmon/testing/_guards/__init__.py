"""Catching a blocked loop or a leaked task."""
