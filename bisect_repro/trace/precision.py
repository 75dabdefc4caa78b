"""How many bits each floating-point type has, and how many of them two sound programs can be trusted to share."""

FRACTION_BITS = {"float64": 52, "float32": 23, "tf32": 10, "float16": 10, "bfloat16": 7}
# Sums of the narrow types are made in float32, and rounded once. Those of the wide ones lose bits as they go.
TRUSTED_BITS = {"float64": 42, "float32": 16, "tf32": 9, "float16": 9, "bfloat16": 6}
