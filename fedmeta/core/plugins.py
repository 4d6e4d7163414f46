"""Users' own components, named by Hydra's `_target_`."""

import ast
import builtins
import hashlib
import inspect
import json
import linecache
import re
import site
import sys
import sysconfig
import threading
import traceback
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from importlib.machinery import PathFinder
from importlib.util import decode_source, find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, Self, TypeVar, cast

from fedmeta.core.errors import ConfigError, FedmetaError, PluginError, machine_fault
from fedmeta.core.files import user_path

Part = TypeVar("Part")

CUSTOM = "custom"  # the `name` of a component that has a `_target_`
KINDS = ("data", "model", "algorithm", "attack", "defense")

# The settings that name these two kinds have no section of their own.
_KEYS = {"adapter": "eval.adapters", "trigger": "attack.trigger"}
_PICTURES = re.compile(r"\.(png|jpe?g|jfif|gif|bmp|tiff?|webp|p[bgpn]m|svg)$", re.IGNORECASE)

_LOADING = threading.RLock()
_IMPORTED: dict[str, list[str]] = {}  # the hashes of each package's files, as it was imported
_LIBRARY_FOLDERS = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
_INSTALLED = [Path(folder).resolve() for folder in _LIBRARY_FOLDERS]


def is_target(name: str) -> bool:
    """Tell whether a component's name is that of a user's code."""
    return "." in name and (":" in name or not _PICTURES.search(name))


def label_of(name: str) -> str:
    """Return what a report calls a component: the name of a user's class, or else its own."""
    return name.replace(":", ".").rpartition(".")[2] if is_target(name) else name


@dataclass
class PluginConfig:
    """The settings by which a section of the config names a user's code."""

    _target_: str | None = None  # `module.Name` or `FILE.py:Name`
    args: dict[str, Any] = field(default_factory=dict)  # what it is called with
    sha256: str | None = None  # of its code, once a run has settled it


@dataclass
class ComponentConfig(PluginConfig):
    """A section that chooses a component: a built-in one by `name`, or else a user's."""

    name: str = CUSTOM

    @property
    def label(self) -> str:
        """What a report calls the component: its name, or that of the user's class."""
        return label_of(self._target_ or self.name)


Settings = TypeVar("Settings", bound=PluginConfig)


@dataclass(frozen=True)
class Plugin:
    """A user's class. Its files' text travels with it, so a Ray worker needs no copy of them."""

    kind: str = field(compare=False)
    name: str
    arguments: str  # JSON, which can be hashed
    sha256: str
    file: Path | None = field(repr=False, compare=False)  # None: `name` is a dotted path
    sources: dict[Path, str] = field(repr=False, compare=False)
    command: str = field(default="", repr=False)  # the one that it is loaded for

    @classmethod
    def find(cls, kind: str, settings: PluginConfig, folder: Path = Path()) -> Self | None:
        """Read the code that `settings` name, if any. Relative names start at `folder`."""
        if (target := settings._target_) is None:
            return None
        file, name = _locate(kind, target, folder)
        arguments = json.dumps(settings.args, sort_keys=True)
        try:
            sources = _with_neighbours(file, {}) if file else {}
        except (OSError, SyntaxError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise ConfigError(f"{_key(kind)}: cannot read {file}: {reason}.") from error
        packages = _own_packages(sources) if file else [name.partition(".")[0]]
        texts = [*sources.values(), *(each for n in packages for each in _package_hashes(n))]
        digest = hashlib.sha256(json.dumps(texts).encode()).hexdigest()
        return cls(kind, name, arguments, digest, file, sources)

    @property
    def target(self) -> str:
        return f"{self.file}:{self.name}" if self.file else self.name

    def loaded_for(self, command: str) -> Self:
        """Return it with nothing kept from other commands, since files that it read may change."""
        return replace(self, command=command)

    def settle(self, settings: Settings) -> Settings:
        """Return `settings` with the code's absolute path and its hash, for a run to store."""
        return replace(settings, _target_=self.target, sha256=self.sha256)

    def build(self, base: Callable[..., Part], **offered: Any) -> Part:
        """Call the target with its arguments, and with each of `offered` that it has a name for."""
        from hydra.utils import get_object, instantiate

        with self.blamed():
            target = self._from_file(self.file) if self.file else get_object(self.name)
            wanted = inspect.signature(target).parameters
            given = {name: value for name, value in offered.items() if name in wanted}
            call = {**given, **json.loads(self.arguments), "_target_": target}
            try:
                built = instantiate(call, _convert_="all")
            except Exception as error:
                raise error.__cause__ or error from None
        assert isinstance(base, type)  # `type[Part]` would not admit an abstract one
        if not isinstance(built, base):
            raise ConfigError(
                f"{_key(self.kind)}: {self.name} gives a {type(built).__name__}, and must give "
                f"a {base.__name__}. docs/extending.md has an example."
            )
        return cast(Part, built)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turn an exception in the user's code into an error that gives its line."""
        try:
            yield
        except FedmetaError:
            raise
        except Exception as error:
            if fault := machine_fault(error):
                raise fault from error
            frames = traceback.extract_tb(error.__traceback__)
            inside = [frame for frame in frames if Path(frame.filename) in self.sources]
            where = f" at {inside[-1].filename}, line {inside[-1].lineno}" if inside else ""
            raise PluginError(
                f"The {self.kind} {self.name} failed{where}: {type(error).__name__}: {error}"
            ) from error

    def _from_file(self, file: Path) -> Any:
        _make_importable(file.parent)  # for packages beside it
        if not hasattr(module := self._module(file), self.name):
            raise ConfigError(f"{_key(self.kind)}: {file} defines no {self.name}.")
        return getattr(module, self.name)

    def _module(self, file: Path) -> ModuleType:
        """Import a file. Its hash is in the module's name, so an edited file is imported anew."""
        name = f"_fedmeta_plugin_{self.sha256[:16]}_{self.command}_{zlib.crc32(bytes(file)):x}"
        with _LOADING:
            if name not in sys.modules:
                module = sys.modules[name] = ModuleType(name)
                importing = vars(builtins) | {"__import__": self._import}
                vars(module).update(__file__=str(file), __builtins__=importing)
                linecache.checkcache(str(file))
                try:
                    exec(compile(self.sources[file], file, "exec"), vars(module))
                except BaseException:
                    del sys.modules[name]
                    raise
            return sys.modules[name]

    def _import(self, name: str, *rest: Any, **options: Any) -> ModuleType:
        beside = {file.stem: file for file in self.sources if file != self.file}
        return self._module(beside[name]) if name in beside else __import__(name, *rest, **options)


def blaming(plugin: Plugin | None) -> AbstractContextManager[None]:
    """Return the context in which a component runs. None: it is one of ours."""
    return plugin.blamed() if plugin else nullcontext()


def _key(kind: str) -> str:
    return _KEYS.get(kind, f"{kind}._target_")


def _own_packages(sources: dict[Path, str]) -> list[str]:
    """Return the packages that these files import, other than installed ones."""
    folder = next(iter(sources)).parent
    imported = {name.partition(".")[0] for text in sources.values() for name in _imports(text)}
    others = imported - {file.stem for file in sources}
    own = sorted(name for name in others if _own_home(name, folder))
    if own:
        _make_importable(folder)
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


def _locate(kind: str, target: str, folder: Path) -> tuple[Path | None, str]:
    path, colon, name = target.rpartition(":")
    if colon and path.endswith(".py") and name.isidentifier():
        return (folder / user_path(path)).resolve(), name
    *modules, name = parts = target.split(".")
    if not modules or name == "py" or not all(part.isidentifier() for part in parts):
        raise ConfigError(f"{_key(kind)}={target} must be module.Name or FILE.py:Name.")
    root = folder.resolve()
    if modules[0] == "__main__" and kind in _KEYS:
        raise ConfigError(f"{target} is in the running script. Move it to a file: FILE.py:Name.")
    home = _own_home(modules[0], root)
    if home and home.is_dir():  # a package, whose modules may import each other
        _make_importable(root)
    elif home and len(modules) == 1:
        return home, name
    return None, target  # if it is missing, importing it will tell


def _own_home(module: str, folder: Path) -> Path | None:
    """Return a top-level module's file, or a package's folder. None: it is not the user's own."""
    spec = PathFinder.find_spec(module, [str(folder), *sys.path])
    if module == "fedmeta" or not spec:
        return None
    home = Path(next(iter(spec.submodule_search_locations or []), str(spec.origin))).resolve()
    return None if any(map(home.is_relative_to, _INSTALLED)) else home


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _with_neighbours(file: Path, found: dict[Path, str]) -> dict[Path, str]:
    """Read a file, and those beside it that it imports."""
    found[file] = decode_source(file.read_bytes())
    for name in _imports(found[file], file.name):
        if (other := file.with_name(f"{name}.py")).is_file() and other not in found:
            _with_neighbours(other, found)
    return found


def _imports(source: str, filename: str = "") -> Iterator[str]:
    """Yield the dotted name of each module that some source code imports."""
    for node in ast.walk(ast.parse(source, filename)):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module
