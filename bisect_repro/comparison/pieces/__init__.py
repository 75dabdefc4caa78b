"""Runs that cut one computation differently: into other batches, over ranks, or token by token."""
