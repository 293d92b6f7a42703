"""From what is known of a run to what a report says of it."""
