"""The configs of a sweep's jobs."""

import itertools
import math
from collections.abc import Sequence

from hydra.core.override_parser.types import Override

from fedmeta.config.compose import RunSpec, compose_run
from fedmeta.config.overrides import assignments, is_argument, key_of, parse, section_of
from fedmeta.errors import ConfigError

_MOST_JOBS = 1000


def compose_sweep(arguments: Sequence[str]) -> list[RunSpec]:
    """Return a job for each combination of the swept values; the last key varies fastest."""
    axes = [_values(override) for override in parse(arguments)]
    if math.prod(map(len, axes)) > _MOST_JOBS:
        raise ConfigError(f"A sweep may have at most {_MOST_JOBS:,} jobs.")
    code = {each: section_of(each) for axis in axes for each in axis if _is_code(each)}
    jobs = []
    for combination in itertools.product(*axes):
        # Where a user's code is swept beside built-in options, its arguments are for it alone.
        idle = set(code.values()) - {code.get(each) for each in combination}
        kept = [a for a in combination if not (is_argument(key_of(a)) and section_of(a) in idle)]
        jobs.append(compose_run(kept))
    return jobs


def _is_code(argument: str) -> bool:
    return f"{section_of(argument)}._target_" in assignments([argument])


def _values(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if not override.is_discrete_sweep():
        raise ConfigError(f"Cannot sweep {override.input_line}: give a list of values or a range.")
    values = list(itertools.islice(override.sweep_string_iterator(), _MOST_JOBS + 1))
    if not values:
        raise ConfigError(f"{override.input_line} has no values.")
    return [f"{override.key_or_group}={value}" for value in values]
