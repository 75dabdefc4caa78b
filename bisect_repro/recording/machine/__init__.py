"""The process, the hardware and the installed libraries, as far as they can change a result."""
