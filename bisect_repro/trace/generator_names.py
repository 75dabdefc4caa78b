"""The names of Python's and NumPy's generators, which are watched under every framework."""

PYTHON_GLOBAL = "Python's random module"
PYTHON_PRIVATE = "a private random.Random"
NUMPY_GLOBAL = "NumPy's global generator"
NUMPY_PRIVATE = "a private NumPy generator"
