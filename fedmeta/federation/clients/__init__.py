"""Benign and poisoning clients, and the Flower ClientApp that serves them."""
