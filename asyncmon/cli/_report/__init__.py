"""`asyncmon report`: from files to lines, to one `Report`, to text, JSON or a page."""
