"""What differs by chance outside any framework: Python's and NumPy's generators, entropy, and orders."""
