"""`torch.compile`: keeping out of the compiler's way, and recording what it makes."""
