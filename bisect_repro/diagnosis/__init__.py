"""Why: small rules from evidence to cause."""
