"""The names of Python's and NumPy's generators, which are watched under every framework."""

PYTHON_GLOBAL = "Python's random module"
PYTHON_PRIVATE = "a private random.Random"
NUMPY_GLOBAL = "NumPy's global generator"
NUMPY_PRIVATE = "a private NumPy generator"

# The dtype and shape of NumPy's state, and of PyTorch's on a CPU and on a GPU. One that matters shows in its draws.
GENERATOR_STATES = {("uint32", (624,)), ("uint8", (5056,)), ("uint8", (16,))}
