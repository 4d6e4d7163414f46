"""How kernels are compiled and where their machine code is cached. This loads Numba."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

from fedmeta.cache import storing
from fedmeta.files import cache_folder

Function = TypeVar("Function", bound=Callable[..., Any])


class Compiler:
    """A decorator that compiles a function on first use, to run without the GIL.

    Numba notices a change only in a kernel's own file, not in what the kernel calls. So the code
    is kept on disk under a hash of all the `sources`.
    """

    def __init__(self, *sources: Path) -> None:
        digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources))
        self._folder = str(cache_folder() / "kernels" / digest.hexdigest()[:16])

    def __call__(self, function: Function) -> Function:
        # Numba reads this global when it decorates; other users of Numba get theirs back.
        config = cast(Any, numba.config)
        theirs, config.CACHE_DIR = config.CACHE_DIR, self._folder
        try:
            compiled = numba.njit(nogil=True, error_model="numpy")(function)
            with suppress(RuntimeError):  # Numba has found no folder that it can write to
                compiled.enable_caching()
                # It would raise from the kernel's first call if the disk is full.
                compiled._cache.save_overload = storing()(compiled._cache.save_overload)
            return cast(Function, compiled)
        finally:
            config.CACHE_DIR = theirs
