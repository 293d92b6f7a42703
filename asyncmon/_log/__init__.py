"""The log: its format, its one writer and its one reader."""
