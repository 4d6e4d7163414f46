"""The `fedmeta` command."""
