"""A leaderboard's jobs: those of a file in `conf/leaderboard`, and those that a user adds."""

from collections.abc import Iterator, Sequence
from itertools import product

import yaml

from fedmeta.attacks.settings import SHARED_KEYS, TARGET_KEYS
from fedmeta.config.compose import RunSpec
from fedmeta.config.overrides import CONF, key_of, options_of, owner_of, owners_named, section_of
from fedmeta.config.sweeps import compose_sweep
from fedmeta.core.errors import ConfigError
from fedmeta.core.files import Json


def compose_leaderboard(name: str, arguments: Sequence[str]) -> list[RunSpec]:
    """Return the jobs, seed by seed.

    An adapter, attack or server rule that `arguments` name joins the others, with its own settings.
    Any other argument applies to every job.
    """
    if name not in (known := options_of("leaderboard")):
        raise ConfigError(f"There is no leaderboard {name}. Choose from: {', '.join(known)}.")
    board = yaml.safe_load((CONF / "leaderboard" / f"{name}.yaml").read_text("utf-8"))
    attack = _joining(arguments, "attack", ["attack", "attack.trigger", "attack.aim"])
    rule = _joining(arguments, "defense", ["defense"])
    measures = set().union(*(owners_named(e) for e in arguments if key_of(e) == "eval.measures"))
    adapter = [
        each
        for each in arguments
        if key_of(each).startswith(("eval.adapters", "eval.args"))
        and owner_of(each) not in measures
    ]
    common = [each for each in arguments if each not in (*attack, *rule, *adapter)]

    undefended, ruled = board["defenses"][0], board["defenses"][-1]
    attacks, defenses = board["attacks"], board["defenses"]
    if attack:
        attacks.append(attack)
    if adapter:  # it has jobs of its own, so that those which are finished stay so
        defenses.append([*undefended, *adapter])
    if rule:
        defenses.append([*ruled, *rule])
    jobs = {
        repr(job.config): job
        for each, defense in product(attacks, defenses)
        for job in _aimed(board, [*each, *defense, *common])
    }
    return sorted(jobs.values(), key=lambda job: job.config.seed)


def _aimed(board: Json, arguments: Sequence[str]) -> Iterator[RunSpec]:
    """Let each seed draw its own target, unless the user has chosen one."""
    named = any(key_of(each) in TARGET_KEYS for each in arguments)
    for job in compose_sweep([*board["common"], *arguments]):
        drawn = f"attack.draw={job.config.seed}"
        yield from [job] if named else compose_sweep([*job.overrides, drawn])


def _joining(arguments: Sequence[str], section: str, naming: Sequence[str]) -> list[str]:
    """Return the arguments of a section, if one of them names a component."""
    own = [e for e in arguments if section_of(e) == section and key_of(e) not in SHARED_KEYS]
    return own if any(key_of(each) in (*naming, f"{section}._target_") for each in own) else []
