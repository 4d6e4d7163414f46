"""Differentially private statistics and models over the clients."""
