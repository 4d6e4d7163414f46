"""Settings that a Python caller gives as a dict, written as the command line's arguments."""

import os
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from fedmeta.config.overrides import (
    GROUP_KEYS,
    LISTS,
    assignments,
    is_argument,
    key_of,
    literal,
    quoted,
)
from fedmeta.core.errors import ConfigError


def as_arguments(overrides: Sequence[str] | Mapping[str, Any], *, sweep: bool = False) -> list[str]:
    """Keys may be dotted or nested. In a `sweep`, a list where one value belongs is swept."""
    if not isinstance(overrides, Mapping):
        return [overrides] if isinstance(overrides, str) else list(overrides)
    arguments = []
    for key, value in _flat(overrides, ""):
        is_many = _is_list(value) and (sweep or not is_argument(key_of(key)))
        if key_of(key) in LISTS:
            is_many = is_many and any(map(_is_list, value))
            value = value if _is_list(value) or value is None else [value]
        if is_many and not sweep and key != "attack.target":
            raise ConfigError(f"{key} has several values. To sweep them, pass multirun=True.")
        values = value if is_many and sweep else [value]
        arguments.append(f"{key}={','.join(_written(key, each) for each in values)}")
    return arguments


def arguments_of(written: Sequence[str]) -> dict[str, Any]:
    """Read a constructor's arguments, each written as `name=value`."""
    values = assignments([f"model.args.{each}" for each in written])
    return {key.removeprefix("model.args."): value for key, value in values.items()}


def _flat(settings: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping):
            yield from _flat(value, f"{key}.")
        else:
            group = key.removesuffix(".name")
            yield group if key_of(group) in GROUP_KEYS else key, value


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence | np.ndarray) and not isinstance(value, str | bytes)


def _written(key: str, value: Any) -> str:
    if value is None or isinstance(value, bool | np.bool_):
        return "null" if value is None else str(value).lower()
    if isinstance(value, Real):
        return repr(int(value) if isinstance(value, Integral) else float(value))
    if isinstance(value, str | os.PathLike):
        return quoted(literal(os.fsdecode(value)))
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{name}:{_written(key, each)}' for name, each in value.items())}}}"
    if _is_list(value):
        return f"[{','.join(_written(key, each) for each in value)}]"
    raise ConfigError(
        f"{key} must be a number, a text, a path or a list, and not {value!r}. Your own class is "
        'named by its file, as in "FILE.py:Name", so that the run can be resumed.'
    )
