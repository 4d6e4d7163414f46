"""The software that a result depends on."""

import platform
from importlib.metadata import version

import fedmeta

_LIBRARIES = ("flwr", "hydra-core", "numba", "numpy", "pillow", "torch")


def installed_versions() -> dict[str, str]:
    own = {"fedmeta": fedmeta.__version__, "python": platform.python_version()}
    return own | {name: version(name) for name in _LIBRARIES}
