"""What a run saves, and the state in which it ends."""
