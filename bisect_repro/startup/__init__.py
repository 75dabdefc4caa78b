"""Gets into an unmodified process. Uses the standard library alone until the script imports a framework."""
