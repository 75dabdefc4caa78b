"""What loaders and their workers make."""
