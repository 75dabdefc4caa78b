"""Records the user's statements, with digests of the variables that each mentions."""
