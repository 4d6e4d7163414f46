"""The strategy, the round loop and the Flower ServerApp. Nothing here knows who is hostile."""
