"""What the names in the user's source suggest, read once a run has ended. It is never more than a guess."""
