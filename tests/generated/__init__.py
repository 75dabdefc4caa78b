"""Training programs made from a seed, with a change planted at a random place in one of two runs."""
