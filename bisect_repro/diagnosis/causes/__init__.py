"""One module for each cause, named as the user sees it. Each has an `INFO` and its `RULES`."""
