"""PyTorch's random generators."""
