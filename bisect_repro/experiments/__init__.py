"""Running the user's command: once to capture it, or many times to prove a cause."""
