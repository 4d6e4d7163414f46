"""Image sets, their split among clients, and episodes."""
