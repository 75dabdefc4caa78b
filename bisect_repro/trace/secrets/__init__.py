"""Finds passwords, keys and tokens in text, and takes them out before the text is stored."""
