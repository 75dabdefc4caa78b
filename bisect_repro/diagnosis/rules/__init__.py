"""One file for each family of causes. A rule returns None where its evidence is absent."""
