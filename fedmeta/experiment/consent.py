"""What a run folder may make this user's process do.

A folder may come from anyone. So its code runs, and its cluster and ledger are used, only if this
user started the run with them or names them again. What the user started is recorded outside the
folder, as an empty file that is named by a hash.
"""

import hashlib
import json
import shlex
from collections.abc import Collection, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass
from pathlib import Path

from fedmeta.config.compose import amend, restore
from fedmeta.config.overrides import assignments, is_argument, key_of, names_code, quoted
from fedmeta.config.schema import Config
from fedmeta.config.sections import RuntimeConfig
from fedmeta.core.errors import ConfigError, RunError, printable
from fedmeta.core.files import Json, data_folder
from fedmeta.core.plugins import KINDS, is_target, label_of
from fedmeta.core.progress import Progress
from fedmeta.privacy import Ledger
from fedmeta.storage.folder import RunFolder
from fedmeta.storage.manifest import Manifest

_ADAPTER, _MEASURE = _LISTS = "eval.adapters", "eval.measures"


@dataclass(frozen=True)
class Code:
    """One of the classes that a config names."""

    key: str  # the setting that names it
    target: str
    arguments: Json

    @property
    def has_code_in_arguments(self) -> bool:
        """Hydra calls a `_target_` among the arguments too, and an interpolation can make one."""
        return any(mark in json.dumps(self.arguments) for mark in ("_target_", "${"))


def code_in(config: Config) -> list[Code]:
    sections = {kind: getattr(config, kind) for kind in KINDS}
    found = [Code(kind, e._target_, e.args) for kind, e in sections.items() if e._target_]
    if is_target(config.attack.trigger):
        found.append(Code("attack.trigger", config.attack.trigger, config.attack.trigger_args))
    listed = {_ADAPTER: [config.algorithm.adapter, *config.eval.adapters]}
    for key, names in (listed | {_MEASURE: config.eval.measures or []}).items():
        for target in filter(is_target, dict.fromkeys(names)):
            found.append(Code(key, target, config.eval.args.get(label_of(target), {})))
    return found


def remember(manifest: Manifest, config: Config, progress: Progress) -> None:
    """Record that this user gave the run all that `config` names."""
    given: list[object] = list(map(asdict, code_in(config)))
    given += [] if config.runtime.local else [asdict(config.runtime)]
    given += [config.ledger.path] if config.charged else []
    try:
        for mark in (_mark(manifest, each) for each in given):
            mark.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            mark.touch()
    except OSError as error:
        progress.warn(
            f"Cannot record in {data_folder()} that you started this run: {error.strerror}. To "
            "resume or evaluate it, you will have to name its code and its cluster again."
        )


def require_own_ledger(folder: RunFolder, config: Config, arguments: Sequence[str]) -> None:
    """Refuse to spend from a ledger only because somebody's folder points to it."""
    if not config.charged or "ledger.path" in map(key_of, arguments):
        return
    manifest, path = folder.manifest(), Path(str(config.ledger.path))
    if _was_given(manifest, config.ledger.path):
        return
    if not (path.exists() and Ledger(path).find(f"{manifest.identity}/training")):
        raise RunError(
            f"{folder.path} would be charged to a ledger that you did not start it with. To spend "
            "from it, find it on this machine, and name it again: "
            f"{printable(shlex.quote(f'ledger.path={path}'))}."
        )


def with_code_of(settled: Config, config: Config) -> Config:
    """Return `config` with its code at the places where `settled` has found it."""
    config = deepcopy(config)
    for kind in KINDS:
        getattr(config, kind)._target_ = getattr(settled, kind)._target_
    if is_target(config.attack.trigger):
        config.attack.trigger = settled.attack.trigger
    name_listed(config, [(each.key, each.target) for each in code_in(settled)])
    return config


def _was_given(manifest: Manifest, setting: object) -> bool:
    """Tell whether this user gave the run a setting, as `remember` recorded it."""
    return _mark(manifest, setting).exists()


def consented(
    folder: RunFolder,
    arguments: Sequence[str],
    progress: Progress,
    *,
    measuring: bool = False,
    only: str | None = None,
) -> Config:
    """Return a stored run's config under `arguments`, if all that it would run is invited.

    Args:
        measuring: Whether the lists of adapters and measures may choose others than the run's.
        only: The key of the one class that the caller will run, if it runs no others.
    """
    manifest = folder.manifest()
    stored, config = restore(manifest.config), restore(manifest.config)
    if not (config.runtime.local or _was_given(manifest, asdict(config.runtime))):
        config.runtime = RuntimeConfig()
        if "runtime" not in map(key_of, arguments):
            progress.note("You did not start this run on Ray, so it goes on here. Add runtime=ray.")
    config.model.weights = None  # a backbone is trusted, so it is found by its hash or named again
    # Arguments are checked with their class, so those of an absent adapter would not be.
    labels = {label_of(each.target) for each in code_in(config) if each.key in _LISTS}
    config.eval.args = {label: e for label, e in config.eval.args.items() if label in labels}
    named = _named(arguments)
    invited = set(named)
    for code in code_in(config):
        if _was_given(manifest, asdict(code)):
            invited.add((code.key, code.target))
        elif code.has_code_in_arguments:
            code.arguments.clear()  # so that they too count only if they are given again
    config = amend(config, arguments)
    if not measuring:
        config.eval.adapters = [*stored.eval.adapters, *config.eval.adapters]
        config.eval.measures = [*(stored.eval.measures or []), *(config.eval.measures or [])]
    name_listed(config, named)

    wanted = [code for code in code_in(config) if only in (None, code.key)]
    if uninvited := [code for code in wanted if (code.key, code.target) not in invited]:
        raise RunError(_refusal(folder, uninvited, config))
    _require_same_code(stored, config, measuring=measuring)
    folder.require_whole_manifest()
    return config


def naming_again(config: Config) -> list[str]:
    """Return arguments that name the code, runtime and ledger of a sweep's job, for its folder."""
    arguments = [*_namings(code_in(config), config), f"runtime={config.runtime.name}"]
    paths = {"runtime.address": config.runtime.address, "ledger.path": config.ledger.path}
    return arguments + [f"{key}={quoted(path)}" for key, path in paths.items() if path]


def _namings(codes: Sequence[Code], config: Config) -> list[str]:
    """Return the arguments that name these classes, with all that `config` lists beside them."""
    arguments = [f"{each.key}={quoted(each.target)}" for each in codes if each.key not in _LISTS]
    for key, beside in {_ADAPTER: config.eval.adapters, _MEASURE: config.eval.measures}.items():
        if targets := [each.target for each in codes if each.key == key]:
            listed = map(quoted, dict.fromkeys([*(beside or []), *targets]))
            arguments.append(f"{key}=[{','.join(listed)}]")
    return arguments


def _named(arguments: Sequence[str]) -> set[tuple[str, str]]:
    """Return the key and the target of each class that these arguments name."""
    named = set()
    for key, value in assignments(arguments).items():
        if names_code(key) and not is_argument(key):
            key = _ADAPTER if key == "algorithm.adapter" else key.removesuffix("._target_")
            targets = map(str, value if isinstance(value, list) else [value])
            named |= {(key, target) for target in filter(is_target, targets)}
    return named


def name_listed(config: Config, targets: Collection[tuple[str, str]]) -> None:
    """Put each target wherever the config has an adapter or a measure of its key and name."""
    by_label = {(key, label_of(target)): target for key, target in targets}

    def named(key: str, names: Sequence[str]) -> list[str]:
        found = (by_label.get((key, label_of(e)), e) if is_target(e) else e for e in names)
        return list(dict.fromkeys(found))

    (config.algorithm.adapter,) = named(_ADAPTER, [config.algorithm.adapter])
    config.eval.adapters = named(_ADAPTER, config.eval.adapters)
    config.eval.measures = named(_MEASURE, config.eval.measures or []) or None


def _require_same_code(stored: Config, config: Config, *, measuring: bool) -> None:
    """Naming a run's code again can say where it is, but cannot make it another class."""

    def described(each: Config) -> dict[str, object]:
        names: dict[str, object] = {kind: getattr(each, kind).label for kind in KINDS}
        names |= {f"{kind}.args": getattr(each, kind).args for kind in KINDS}
        names["attack.trigger"] = label_of(each.attack.trigger)
        names["attack.trigger_args"] = each.attack.trigger_args
        names["algorithm.adapter"] = label_of(each.algorithm.adapter)
        if not measuring:
            names |= {
                _ADAPTER: list(map(label_of, each.eval.adapters)),
                _MEASURE: each.eval.own_measures,
                "eval.args": each.eval.args,
            }
        return names

    then, now = described(stored), described(config)
    for key in (key for key in then if then[key] != now[key]):
        was = printable(then[key])
        raise ConfigError(f"{key} cannot change in a stored run. Give it as the run had it: {was}.")


def _refusal(folder: RunFolder, uninvited: Sequence[Code], config: Config) -> str:
    # `evaluate` measures the adapters that it is given, so the argument has all of the run's.
    arguments = shlex.join(_namings(uninvited, config))
    listed = ", ".join(
        printable(f"{each.target} with {each.arguments}" if each.arguments else each.target)
        for each in uninvited
    )
    return (
        f"{folder.path} names code that you did not start this run with, so none of it was run: "
        f"{listed}. If you have read that code and trust it, name it again, at the place where you "
        f"have it: {printable(arguments, 2000)}. In Python, give that to "
        "fedmeta.load or fedmeta.evaluate."
    )


def _mark(manifest: Manifest, setting: object) -> Path:
    run = manifest.identity or manifest.created  # formats up to 4 gave few runs an identity
    name = hashlib.sha256(json.dumps([run, setting], sort_keys=True).encode()).hexdigest()[:32]
    return data_folder() / "started" / name
