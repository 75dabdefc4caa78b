"""The adapter for JAX, with Flax and Optax."""
