"""What the user has changed since a baseline was recorded, and which of those edits a failure points to."""
