"""Real clients on separate machines, on Flower's SuperLink and SuperNodes."""
