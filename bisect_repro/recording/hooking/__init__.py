"""Getting our hooks into other libraries' functions, and keeping their faults away from the script."""
