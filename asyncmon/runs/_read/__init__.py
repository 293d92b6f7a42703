"""From a run's logs to what is known of it."""
