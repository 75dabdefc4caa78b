"""The zip file for a bug ticket, and the trimmed captures in it."""
