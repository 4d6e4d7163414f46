"""How kernels are compiled and where their machine code is cached."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

from fedmeta.files import cache_folder

Function = TypeVar("Function", bound=Callable[..., Any])


def _kernel_cache() -> str:
    # Numba notices a change only in a kernel's own file, not in what the kernel calls.
    here = Path(__file__).parent
    shared = [here.parents[1] / "models" / "conv4.py", here.parents[1] / "state.py"]
    sources = [*sorted(here.glob("*.py")), *shared]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources))
    return str(cache_folder() / "kernels" / digest.hexdigest()[:16])


_CACHE = _kernel_cache()


def kernel(function: Function) -> Function:
    """Compile `function` on first use, to run without the GIL, and keep the code on disk."""
    # Numba reads this global when it decorates; other users of Numba get theirs back.
    config = cast(Any, numba.config)
    theirs, config.CACHE_DIR = config.CACHE_DIR, _CACHE
    try:
        return cast(Function, numba.njit(nogil=True, cache=True, error_model="numpy")(function))
    finally:
        config.CACHE_DIR = theirs
