"""Where a simulation's messages travel and its arithmetic is done: here, or on Ray."""
