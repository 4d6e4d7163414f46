"""Users' own components, named by Hydra's `_target_`: importing their code, and building them."""

import builtins
import inspect
import json
import linecache
import sys
import threading
import traceback
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any, Self, TypeVar, cast

from fedmeta.core.errors import ConfigError, FedmetaError, PluginError, machine_fault
from fedmeta.core.files import IMAGE_SUFFIXES
from fedmeta.core.sources import code_sha256, locate, make_importable, with_neighbours

Part = TypeVar("Part")

CUSTOM = "custom"  # the `name` of a component that has a `_target_`
KINDS = ("data", "model", "algorithm", "attack", "defense")

# The settings that name these kinds have no section of their own.
_KEYS = {"adapter": "eval.adapters", "measure": "eval.measures", "trigger": "attack.trigger"}
_PICTURES = (*IMAGE_SUFFIXES, ".svg")  # which is no trigger, but is no class either

_LOADING = threading.RLock()


def is_target(name: str) -> bool:
    """Tell whether a component's name is that of a user's code."""
    return "." in name and (":" in name or not name.lower().endswith(_PICTURES))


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
        if target.startswith("__main__.") and ":" not in target and kind in _KEYS:
            raise ConfigError(
                f"{target} is in the running script. Move it to a file: FILE.py:Name."
            )
        file, name = locate(_key(kind), target, folder)
        arguments = json.dumps(settings.args, sort_keys=True)
        try:
            sources = with_neighbours(file, {}) if file else {}
        except (OSError, SyntaxError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise ConfigError(f"{_key(kind)}: cannot read {file}: {reason}.") from error
        return cls(kind, name, arguments, code_sha256(sources, name), file, sources)

    @property
    def target(self) -> str:
        return f"{self.file}:{self.name}" if self.file else self.name

    def loaded_for(self, command: str) -> Self:
        """Return it with nothing kept from other commands, since files that it read may change."""
        return replace(self, command=command)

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
        make_importable(file.parent)  # for packages beside it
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
