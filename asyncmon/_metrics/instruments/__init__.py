"""The objects that users record through."""
