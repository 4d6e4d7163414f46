"""The versions of the software that computes a run's results."""

import hashlib
import platform
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path

from fedmeta.version import __version__

SOURCE = "fedmeta source"

_LIBRARIES = ("flwr", "hydra-core", "numba", "numpy", "pillow", "torch")
_PACKAGE = Path(__file__).parents[1]
# These packages shape no weight and no measure, so editing them outdates nothing.
_WITHOUT_ARITHMETIC = ("cli", "pages", "privacy", "release", "reports", "tables", "transparency")


@cache  # every job of a sweep asks several times
def installed_versions() -> Mapping[str, str]:
    """Many commits share a version number, so fedmeta is also known by a hash of its source."""
    ours = {"fedmeta": __version__, SOURCE: source_sha256(_PACKAGE)}
    return ours | {"python": platform.python_version()} | {n: version(n) for n in _LIBRARIES}


def source_sha256(package: Path) -> str:
    digest = hashlib.sha256()
    for name in sorted(file.relative_to(package).as_posix() for file in package.rglob("*.py")):
        if name.partition("/")[0] not in _WITHOUT_ARITHMETIC:
            digest.update(name.encode() + (package / name).read_bytes())
    return digest.hexdigest()[:12]


def version_name(versions: Mapping[str, str]) -> str:
    """Return fedmeta's version with its source's hash, as in 0.2.0-3fa94c01be72."""
    return "-".join(versions[name] for name in ("fedmeta", SOURCE) if name in versions)


def changes(earlier: Mapping[str, str], later: Mapping[str, str]) -> str:
    """Describe how two sets of versions differ, as in "torch 2.11.0 to 2.13.0". Empty: not."""
    changed = [name for name, now in later.items() if earlier.get(name, now) != now]
    if "fedmeta" in changed and SOURCE in changed:
        changed.remove(SOURCE)
    return ", ".join(f"{name} {earlier[name]} to {later[name]}" for name in changed)
