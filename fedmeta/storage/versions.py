"""The software that a result depends on."""

import platform
from functools import cache
from importlib.metadata import version

from fedmeta.version import __version__

_LIBRARIES = ("flwr", "hydra-core", "numba", "numpy", "pillow", "torch")
_version = cache(version)  # every job of a sweep asks several times


def installed_versions() -> dict[str, str]:
    ours = {"fedmeta": __version__, "python": platform.python_version()}
    return ours | {name: _version(name) for name in _LIBRARIES}
