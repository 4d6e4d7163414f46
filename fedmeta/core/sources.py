"""Finding a user's source files, and hashing them, without running any."""

import ast
import hashlib
import json
import site
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import PathFinder
from importlib.util import decode_source, find_spec
from pathlib import Path

from fedmeta.core.errors import ConfigError
from fedmeta.core.files import user_path

_IMPORTED: dict[str, list[str]] = {}  # the hashes of each package's files, as it was imported
_LIBRARY_FOLDERS = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
_INSTALLED = [Path(folder).resolve() for folder in _LIBRARY_FOLDERS]


def locate(key: str, target: str, folder: Path) -> tuple[Path | None, str]:
    """Return the file and the name that the setting `key` gives. No file: it is a dotted path."""
    path, colon, name = target.rpartition(":")
    if colon and path.lower().endswith(".py") and name.isidentifier():
        return (folder / user_path(path)).resolve(), name
    *modules, name = parts = target.split(".")
    if not modules or name == "py" or not all(part.isidentifier() for part in parts):
        raise ConfigError(f"{key}={target} must be module.Name or FILE.py:Name.")
    root = folder.resolve()
    home = _own_home(modules[0], root)
    if home and home.is_dir():  # a package, whose modules may import each other
        make_importable(root)
    elif home and len(modules) == 1:
        return home, name
    return None, target  # if it is missing, importing it will tell


def code_sha256(sources: dict[Path, str], name: str) -> str:
    """Hash these files and the user's packages that they import, or else the package of `name`."""
    packages = _own_packages(sources) if sources else [name.partition(".")[0]]
    texts = [*sources.values(), *(each for n in packages for each in _package_hashes(n))]
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()


def _own_packages(sources: dict[Path, str]) -> list[str]:
    """Return the packages that these files import, other than installed ones."""
    folder = next(iter(sources)).parent
    imported = {name.partition(".")[0] for text in sources.values() for name in _imports(text)}
    others = imported - {file.stem for file in sources}
    own = sorted(name for name in others if _own_home(name, folder))
    if own:
        make_importable(folder)
    return own


def _package_hashes(package: str) -> list[str]:
    """Return a hash of each source file in a package."""
    spec = None if package == "__main__" else find_spec(package)
    folders = (spec and spec.submodule_search_locations) or []
    files = [file for folder in folders for file in sorted(Path(folder).rglob("*.py"))]
    files += [Path(spec.origin)] if spec and spec.has_location and spec.origin else []
    hashes = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    if package not in sys.modules:
        _IMPORTED[package] = hashes
    if _IMPORTED.setdefault(package, hashes) != hashes:
        raise ConfigError(
            f"The package {package} has been edited since Python imported it, so its old code "
            "would run. Start Python again, or name the code as FILE.py:Name."
        )
    return hashes


def _own_home(module: str, folder: Path) -> Path | None:
    """Return a top-level module's file, or a package's folder. None: it is not the user's own."""
    spec = PathFinder.find_spec(module, [str(folder), *sys.path])
    if module == "fedmeta" or not spec:
        return None
    home = Path(next(iter(spec.submodule_search_locations or []), str(spec.origin))).resolve()
    return None if any(map(home.is_relative_to, _INSTALLED)) else home


def make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def with_neighbours(file: Path, found: dict[Path, str]) -> dict[Path, str]:
    """Read a file, and those beside it that it imports."""
    found[file] = decode_source(file.read_bytes())
    for name in _imports(found[file], file.name):
        if (other := file.with_name(f"{name}.py")).is_file() and other not in found:
            with_neighbours(other, found)
    return found


def _imports(source: str, filename: str = "") -> Iterator[str]:
    """Yield the dotted name of each module that some source code imports."""
    for node in ast.walk(ast.parse(source, filename)):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module
