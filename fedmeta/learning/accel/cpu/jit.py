"""The decorator of this engine's kernels."""

from pathlib import Path

from fedmeta.core.jit import Compiler

_HERE = Path(__file__).parent
_CONSTANTS = [
    _HERE.parents[2] / "models" / "conv4.py",
    _HERE.parent / "targets.py",
    *(_HERE.parents[1] / name for name in ("optimizers.py", "instructions.py")),
]

kernel = Compiler(*sorted(_HERE.rglob("*.py")), *_CONSTANTS)
