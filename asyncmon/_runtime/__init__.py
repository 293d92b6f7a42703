"""What the rest stands on: time, waking, exit and fork. It knows nothing of events or metrics."""
