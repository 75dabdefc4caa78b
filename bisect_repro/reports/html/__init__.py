"""The HTML report, and the data that only it draws."""
