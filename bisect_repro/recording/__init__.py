"""One recording in progress: steps, call sites, Python and NumPy generators, environment."""
