"""Typed settings, their checks, and their composition by Hydra."""
