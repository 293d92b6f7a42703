"""What is stuck: timed blocks that run too long, and code that holds an event loop."""
