"""From what is known of a run to its findings."""
