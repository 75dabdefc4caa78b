"""The adapter for scikit-learn, and for the libraries that implement its interface."""
