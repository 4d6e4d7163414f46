"""The patterns that an attacker stamps on an image, one to a file."""
