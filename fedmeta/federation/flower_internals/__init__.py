"""Every private name of Flower's that fedmeta uses. Check this package when the pin moves."""
