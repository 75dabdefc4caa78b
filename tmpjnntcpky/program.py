import numpy as np

values = np.arange(125 * 10**6, dtype=float)
values.tofile("values.bin")
