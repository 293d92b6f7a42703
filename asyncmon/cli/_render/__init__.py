"""Drawing for a terminal or a page."""
