"""What stands behind the functions and results that `fedmeta` exports."""
