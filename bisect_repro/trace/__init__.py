"""Events, digests and the file format."""
