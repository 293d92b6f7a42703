"""What looks at the program: its stacks, its loops, and what it uses of the machine."""
