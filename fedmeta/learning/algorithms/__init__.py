"""The algorithms by which a client trains, one to a file."""
