"""Where each run goes: its grid, its row and its column, each named by what sets it apart.

Runs get the same three labels only if they agree in every setting. A label leaves out a setting
that follows from another that it names, such as an algorithm's adapter.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fedmeta.attacks.settings import SHARED_KEYS
from fedmeta.core.errors import printable
from fedmeta.core.files import Json
from fedmeta.storage.fingerprint import is_hash

_FOLLOWS = {
    "engine": ("algorithm", "model"),
    "data.rotations": ("algorithm",),
    "eval.shots": ("task.shots",),
    "attack.target": ("data", "attack.draw"),
    "attack.backdoor": ("data", "attack.draw"),
    "federation.per_round": ("federation.cohorts",),
    "attack.trigger.sha256": ("attack.trigger",),
}


class Place(NamedTuple):
    setting: str  # all that differs but attack and defence; empty if nothing does
    attack: str
    defense: str


def differing(runs: Sequence[Json]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run)
    return [key for key in keys if len({repr(run.get(key, ...)) for run in runs}) > 1]


def text_of(run: Json, key: str) -> str:
    """Write a setting so that different values never look alike. Empty: the run lacks it."""
    if key not in run:
        return ""
    value = run[key]
    if isinstance(value, str) and re.fullmatch(r"[\w./~()-]+", value):
        bare = is_hash(key) or not re.fullmatch(r"true|false|null|NaN|-?Infinity|[\d.e-]+", value)
        if bare:
            return value
    written = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return written if written.isprintable() else json.dumps(value, separators=(",", ":"))


def places(runs: Sequence[Json]) -> list[Place]:
    varying = differing(runs)
    texts = [{key: text_of(run, key) for key in varying} for run in runs]
    keys = [key for key in varying if not _is_implied(key, texts)]
    common = [key for key in keys if _part(key) is None]
    attacks, defenses = (_part_labels(part, runs, texts, keys) for part in ("attack", "defense"))
    return [
        Place(", ".join(f"{key}={text[key]}" for key in common if text[key]), attack, defense)
        for text, attack, defense in zip(texts, attacks, defenses, strict=True)
    ]


def _part(key: str) -> str | None:
    section = "defense" if key == "federation.cohorts" else key.partition(".")[0]
    return section if section in ("attack", "defense") and key not in SHARED_KEYS else None


def _is_implied(key: str, texts: Sequence[dict[str, str]]) -> bool:
    section, dot, _ = key.partition(".")
    causes = [*_FOLLOWS.get(key, ()), *(["experiment"] if dot else [])]
    causes += [section] if dot and section not in ("attack", "defense") else []
    return any(
        len({(text[cause], text[key]) for text in texts}) == len({text[cause] for text in texts})
        for cause in causes
        if cause in texts[0]
    )


def _part_labels(
    part: str, runs: Sequence[Json], texts: Sequence[dict[str, str]], keys: Sequence[str]
) -> list[str]:
    """Give an option the settings that vary within it, and those in which it is the exception."""
    shown = defaultdict(list)
    for key in (key for key in keys if _part(key) == part and key != part):
        values = defaultdict(list)
        for run, text in zip(runs, texts, strict=True):
            values[run[part]].append(text[key])
        ((usual, _),) = Counter(each[0] for each in values.values()).most_common(1)
        is_code = key in (f"{part}._target_", f"{part}.sha256")  # its name says that much
        for name, taken in values.items():
            if len(set(taken)) > 1 or (taken[0] != usual and not is_code):
                shown[name].append(key)
    labels = []
    for run, text in zip(runs, texts, strict=True):
        details = [f"{key.partition('.')[2]}={text[key]}" for key in shown[run[part]] if text[key]]
        labels.append(printable(run[part]) + (f" ({', '.join(details)})" if details else ""))
    return labels
