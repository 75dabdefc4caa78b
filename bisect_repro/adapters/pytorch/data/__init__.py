"""Data loaders, and the samples in their batches."""
