"""The only importers of frameworks. Each adapter turns its framework into neutral events."""
