"""What `bisect-repro show` tells about one capture."""
