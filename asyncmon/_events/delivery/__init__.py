"""The ways in which an event reaches a handler: inline, on a thread, or in a task."""
