"""Makes edits in copies of the user's source, keeping its formatting, and writes them as a diff."""
