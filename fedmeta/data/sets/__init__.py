"""The data sets, one to a file."""
