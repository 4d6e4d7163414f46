"""Adapters: the ways in which a client turns the shared weights into its own classifier."""
