"""The tables that `scripts/tables.py` writes into the docs. Each is a function of the runs."""
