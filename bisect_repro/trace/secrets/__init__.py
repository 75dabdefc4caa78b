"""Keeps the text that is known to be harmless, and hides the rest before it is stored or shown."""
