"""Sampling the stacks of threads and tasks, which `runs` turns into the lines to blame."""
