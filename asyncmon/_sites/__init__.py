"""What a logged stack means: the user's line, what it waits for, and the part that it plays."""
