"""Single ops: from the dispatch mode to an event, in the forward and the backward pass."""
