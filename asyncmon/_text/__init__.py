"""How a value and a table look, wherever they are shown."""
