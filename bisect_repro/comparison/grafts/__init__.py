"""One run, the host, is given the tensors of the other, the donor. That shows the error which each layer adds."""
