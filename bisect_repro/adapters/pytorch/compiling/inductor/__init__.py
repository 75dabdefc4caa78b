"""The kernels that Inductor, the compiler behind `torch.compile`, generates and calls."""
