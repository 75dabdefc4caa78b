"""What can be read from the user's source files: where a value can go, and where a set is put in order."""
