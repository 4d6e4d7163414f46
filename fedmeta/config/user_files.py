"""A user's own YAML: a primary config, an experiment, or another option for a group."""

import difflib
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fedmeta.config.names import with_names_quoted
from fedmeta.config.overrides import (
    CONFIG_DIR,
    CONFIG_NAME,
    GROUP_KEYS,
    LISTS,
    SETTINGS,
    YAML,
    key_of,
    options_of,
)
from fedmeta.config.schema import GROUPS
from fedmeta.core.errors import ConfigError
from fedmeta.core.files import Json, user_path
from fedmeta.core.plugins import CUSTOM, KINDS
from fedmeta.core.settings import flatten, specs_of

_SELF, _NAMES = "_self_", ("name", "_target_")
_GLOBAL = "@package _global_"  # the header of an option that may set any key


@dataclass(frozen=True)
class Folder:
    """What `--config-dir` and `--config-name` say."""

    path: Path | None = None
    primary: Path | None = None

    @classmethod
    def named_by(cls, arguments: Sequence[str]) -> Self:
        given = {key_of(each): each.partition("=")[2] for each in arguments}
        folder, name = given.get(CONFIG_DIR), given.get(CONFIG_NAME)
        if folder is None and name is None:
            return cls()
        if not (path := user_path(folder or ".").absolute()).is_dir():
            raise ConfigError(f"{CONFIG_DIR} must name a folder, and {path} is none.")
        primary = _yaml(path / (name or "config"))
        return cls(path, primary if name or primary.exists() else None)

    def options(self, group: str) -> list[str]:
        files = (self.path / group).glob("*") if self.path else []
        return sorted(each.stem for each in files if each.suffix in YAML)

    def option(self, group: str, choice: str) -> Path | None:
        """Return the user's file that a choice names, if it names one."""
        if group == "experiment" and choice.endswith(YAML):
            return user_path(choice).absolute()
        is_theirs = choice in self.options(group)
        return _yaml(self.path / group / choice) if self.path and is_theirs else None


def _yaml(named: Path) -> Path:
    files = [named] if named.suffix in YAML else [Path(f"{named}{suffix}") for suffix in YAML]
    return next((each for each in files if each.exists()), files[0])


@dataclass(eq=False)
class UserFile:
    """One file, with the options that it chooses taken out of it.

    Hydra would let a file's `name` beat an option on the command line, and would refuse a list of
    defaults that repeats one of ours. As choices, they are simply what the command line overrides.
    """

    path: Path
    body: Json
    defaults: list[Any] = field(default_factory=list)  # what is left to Hydra
    choices: dict[str, str] = field(default_factory=dict)
    weak: set[str] = field(default_factory=set)  # choices without `override`
    experiments: list[str] = field(default_factory=list)  # that it builds on
    beats_experiment: bool = False  # whether its list of defaults puts that before `_self_`

    @classmethod
    def read(cls, path: Path, group: str = "", above: Sequence[Path] = ()) -> list[Self]:
        """Return a file and those that it includes, in the order in which they apply.

        The keys of an option of `group` are that section's. `above` are the files that include it.
        """
        content, is_global = _load(path, group)
        entries, package = content.pop("defaults", []), "" if is_global else group
        file, files = cls(path, _nested({package: content} if package else content)), list[Self]()
        for entry in [*entries, *[_SELF] * (_SELF not in entries)]:
            is_plain = isinstance(entry, str) and entry.rpartition("/")[0] in ("", ".")
            included = _yaml(path.parent / entry.lstrip("/")) if is_plain else path
            if entry == _SELF:
                files.append(file)
                file.defaults.append(entry)
            elif included.exists() and included not in (path, *above):
                files += cls.read(included, group, [*above, path])
            else:
                file._take_default(entry, group, is_before=file not in files)
        for each in GROUP_KEYS:
            file._take_name(each)
        return files

    @property
    def changed(self) -> list[str]:
        """The dotted keys that it sets to other values than the defaults."""
        given = flatten(self.body)
        return [key for key, value in given.items() if SETTINGS.get(key, (value,))[0] != value]

    def node(self, final: dict[str, str]) -> Json:
        """Return it for Hydra, without what belongs to a choice of its own that is not `final`."""
        body = dict(self.body)
        for kind in KINDS:
            if kind in self.choices and final.get(kind) != self.choices[kind] and body.get(kind):
                lost = ("args", "adapter", "name")
                kept = split_arguments(kind, body[kind]).items()
                body[kind] = {key: value for key, value in kept if key not in lost}
        return {"defaults": self.defaults, **body}

    def check_keys(self, final: dict[str, str]) -> None:
        """Refuse a key that is no setting, unless it is for the user's own code."""
        for key, value in flatten(self.body).items():
            kind, _, name = key.partition(".")
            is_code = kind in KINDS and any("." in e.get(kind, "") for e in (final, self.choices))
            if key in ("hydra.run.dir", "hydra.sweep.dir"):
                raise ConfigError(
                    f"{key} has no effect. A run's or a sweep's folder is set by out."
                )
            if (
                is_code
                and _is_for_built_ins(kind, name)
                and value != SETTINGS.get(key, (value,))[0]
            ):
                raise ConfigError(
                    f"{self.path} sets {key}, which only fedmeta's own options read. For an "
                    f"argument of your code, put it under {kind}.args."
                )
            is_free = is_code or kind == "hydra" or "args." in key or "sha256" in key
            if not (key in SETTINGS or key == "preset" or is_free):
                close = " or ".join(difflib.get_close_matches(key, SETTINGS, 3))
                hint = f"Did you mean {close}?" if close else "--show-config lists them all."
                raise ConfigError(f"{self.path} has the unknown setting {key}. {hint}")

    def _take_default(self, entry: Any, group: str, *, is_before: bool) -> None:
        chosen: tuple[str, Any] = "", None
        if isinstance(entry, dict) and len(entry) == 1:
            ((written, option),) = entry.items()
            name = str(written).removeprefix("override ").removeprefix("optional ")
            chosen = key_of(name.strip().lstrip("/")), option
            self.weak |= set() if str(written).startswith("override ") else {chosen[0]}
        elif isinstance(entry, str):
            name = entry.lstrip("/").removeprefix("experiment/").removesuffix(".yaml")
            if name == "config":
                chosen = "experiment", None
            elif group and name in options_of(group):
                chosen = group, name
            elif name in options_of("experiment") or "experiment/" in entry:
                chosen = "experiment", name
        key, option = chosen
        if key == "experiment" and isinstance(option, str | None):
            self.experiments += [option] if option else []
            self.beats_experiment |= is_before
        elif (key in GROUP_KEYS or key.startswith("hydra/")) and isinstance(option, str):
            self.choices[key] = option
        else:
            self.defaults.append(entry)

    def _take_name(self, group: str) -> None:
        section, chosen = self.body.get(group), None
        if isinstance(section, str):
            chosen = self.body.pop(group)
        elif isinstance(section, dict):
            name, target = (section.pop(key, None) for key in _NAMES)
            chosen = target or name
        if chosen and group == "experiment":
            self.experiments, self.beats_experiment = [str(chosen)], True
        elif chosen:
            self.choices[group] = str(chosen)
            self.weak.discard(group)


def _load(path: Path, group: str) -> tuple[Json, bool]:
    """Return a file's content, and whether its header gives it the global package."""
    try:
        text = path.read_text("utf-8")
        is_global = _GLOBAL in text
        loaded = OmegaConf.load(io.StringIO(with_names_quoted(text, "" if is_global else group)))
    except (OSError, UnicodeError, yaml.YAMLError, OmegaConfBaseException) as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise ConfigError(f"Cannot read {path}: {reason}.") from error
    content: Any = OmegaConf.to_container(loaded)
    if not isinstance(loaded, DictConfig) or not isinstance(content.get("defaults", []), list):
        raise ConfigError(f"{path} must hold keys with their values, and `defaults` as a list.")
    return content, is_global


def _nested(content: Json, prefix: str = "") -> Json:
    """Read keys as the command line does: they may be dotted, and one value may be a list."""
    tree: Json = {}
    for written, value in content.items():
        name, dot, rest = (str(written) if prefix else key_of(str(written))).partition(".")
        value = {rest: value} if dot else value
        if isinstance(value, dict) and name not in ("hydra", "args", "trigger_args"):
            earlier = tree.get(name)
            start = earlier if isinstance(earlier, dict) else {"name": earlier} if earlier else {}
            value = _merged(start, _nested(value, f"{prefix}{name}."))
        elif prefix + name in LISTS and isinstance(value, str | int | float):
            value = value if str(value).startswith(("${", "???")) else [value]
        tree[name] = value
    return tree


def _merged(first: Json, second: Json) -> Json:
    both = [k for k in second if isinstance(first.get(k), dict) and isinstance(second[k], dict)]
    return first | second | {key: _merged(first[key], second[key]) for key in both}


def _is_for_built_ins(kind: str, name: str) -> bool:
    options: Mapping[str, type] = GROUPS[kind]
    readers = {option for option, each in options.items() if name in specs_of(each)}
    return bool(readers) and CUSTOM not in readers


def split_arguments(kind: str, section: Json) -> Json:
    """Move the keys that are none of ours into `args`, since Hydra's users write them so."""
    known = {key.split(".")[1] for key in SETTINGS if key.startswith(f"{kind}.")}
    known |= {*_NAMES, "args", "sha256", "initial_sha256", "trigger_args", "trigger_sha256"}
    theirs = {key: value for key, value in section.items() if key not in known}
    ours = {key: value for key, value in section.items() if key in known}
    return ours | {"name": CUSTOM, "args": (section.get("args") or {}) | theirs}
