"""The `cpu` engine: Conv4's forward and backward passes, compiled by Numba."""
