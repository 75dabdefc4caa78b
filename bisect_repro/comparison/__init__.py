"""Where: align two traces, find the first difference, and measure it."""
