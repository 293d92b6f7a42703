"""Drawing a report's sections on a terminal or a page, and the charts that go with them."""
