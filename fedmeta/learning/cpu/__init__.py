"""The `cpu` engine: Conv4's forward and backward passes, compiled by Numba."""

from fedmeta.learning.cpu.engine import CpuEngine

__all__ = ["CpuEngine"]
