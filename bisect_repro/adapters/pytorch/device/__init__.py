"""What only a GPU needs: digests that never wait for it, its streams and graphs, and kernels that are no ops."""
