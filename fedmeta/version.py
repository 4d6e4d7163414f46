"""The package's version, apart from `__init__` so that any module may import it."""

__version__ = "0.2.0"
