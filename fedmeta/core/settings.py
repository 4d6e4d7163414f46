"""Declaring a setting together with its meaning and its range, and checking values against that."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from typing import Any, NamedTuple, TypeVar, cast, get_args, get_origin

from fedmeta.core.plugins import CUSTOM

Value = TypeVar("Value")

SEEDS = (0, 2**63 - 1)
COHORTS = (1, 100)
MOST_PER_ROUND = 2000  # the server holds a round's updates, at 1 MB each


class Range(NamedTuple):
    """Both ends are allowed, unless `positive` rules out 0. Upper ends bound time and memory."""

    low: float
    high: float
    positive: bool = False


def positive(high: float) -> Range:
    return Range(0, high, positive=True)


@dataclass(frozen=True)
class Spec:
    """What a setting means, and which values it takes. A list's items are checked one by one."""

    meaning: str = ""
    limits: Range | None = None
    choices: Collection[object] | None = None
    also: Callable[[Any], bool] = lambda _: False  # admits values beyond `choices`
    pattern: str | None = None  # a regular expression that a text must match
    path: bool = False  # if so, the command line takes it as typed
    repeats: bool = False  # whether a list may hold a value twice

    def problems(self, key: str, given: Any) -> Iterator[str]:
        values = given if isinstance(given, list) else [given]
        if given in ([], ""):
            yield f"{key} is empty."
        if not self.repeats and any(values.count(value) > 1 for value in values):
            yield f"{key} lists a value twice."
        for value in values:
            if isinstance(value, list | dict):
                yield f"{key} must be a flat list."
            elif value is not None and not self.also(value) and (fault := self._fault(value)):
                yield f"{key}={value} {fault}."

    def _fault(self, value: Any) -> str | None:
        if self.choices is not None and value not in self.choices:
            return f"is unknown. Choose from: {', '.join(map(written, self.choices))}"
        if self.pattern and not re.fullmatch(self.pattern, value, re.ASCII):
            return f"must match {self.pattern}"
        if self.limits and self.limits.positive and value <= 0:
            return "must be above 0"
        if self.limits and not self.limits.low <= value <= self.limits.high:
            return f"must be from {self.limits.low:,} to {self.limits.high:,}"
        return None


def written(choice: object) -> str:
    """Return a choice as a user writes it."""
    return "FILE.py:Name" if choice == CUSTOM else str(choice)


def setting(
    default: Value, meaning: str, limits: tuple[float, float] | Range | None = None, **more: Any
) -> Value:
    """Declare a dataclass field as a setting. `more` are the other fields of `Spec`.

    A subclass that only changes the default assigns a plain value, and inherits the rest.
    """
    spec = Spec(meaning, Range(*limits) if limits else None, **more)
    if isinstance(default, list) or is_dataclass(default):
        return cast(Value, field(default_factory=lambda: copy(default), metadata={Spec: spec}))
    return field(default=default, metadata={Spec: spec})


def with_fields(section: type[Value], more: Mapping[str, tuple[Any, Any]]) -> type[Value]:
    """Make `section` a dataclass that also has these fields, each a type and a `field`."""
    section.__annotations__ = section.__annotations__ | {n: kind for n, (kind, _) in more.items()}
    for name, (_, declared) in more.items():
        setattr(section, name, copy(declared))
    return dataclass(section)


@cache
def specs_of(section: type) -> dict[str, Spec]:
    """Return the fields of a class that were declared with `setting`, by name."""
    return {
        each.name: each.metadata[Spec]
        for owner in reversed(section.__mro__)
        for each in (fields(owner) if is_dataclass(owner) else ())
        if Spec in each.metadata
    }


def limits_in(section: type) -> dict[str, tuple[float, float]]:
    """Return the least and the most of each numeric setting of a class."""
    return {name: spec.limits[:2] for name, spec in specs_of(section).items() if spec.limits}


def walk(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, Spec]]:
    """Yield the dotted key, the value and the spec of each setting in nested dataclasses."""
    specs = specs_of(section.__class__)
    for name in (each.name for each in fields(section)):
        if is_dataclass(value := getattr(section, name)):
            yield from walk(value, f"{prefix}{name}.")
        elif not isinstance(value, dict):  # a plug-in's arguments, which are not ours to check
            yield prefix + name, value, specs.get(name, Spec())


def keys_of_type(section: type, wanted: type, prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of each setting of the `wanted` type. A `list[str]` has both types."""
    for each in fields(section):
        if isinstance(each.type, type) and is_dataclass(each.type):
            yield from keys_of_type(each.type, wanted, f"{prefix}{each.name}.")
        elif _has_type(each.type, wanted):
            yield prefix + each.name


def _has_type(annotation: Any, wanted: type) -> bool:
    origin = get_origin(annotation) or annotation
    inner = () if origin is dict else get_args(annotation)
    return origin is wanted or any(_has_type(each, wanted) for each in inner)


def value_problems(section: Any, prefix: str = "") -> list[str]:
    """Check each setting by itself, and return a message for each fault."""
    return [
        each for key, value, spec in walk(section, prefix) for each in spec.problems(key, value)
    ]


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested dicts into one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= (
            flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat
