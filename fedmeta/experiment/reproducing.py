"""The command that a run stores to reproduce itself."""

import shlex

from fedmeta.config.compose import RunSpec
from fedmeta.config.overrides import key_of
from fedmeta.config.schema import Config
from fedmeta.data.sets.base import DATA_SETS
from fedmeta.plugins import KINDS

_UNNEEDED = ("out", "runtime.address", "ledger.path")


def command_for(job: RunSpec, settled: Config) -> str:
    """Return the command, with `auto` and the preset resolved and users' files named in full."""
    data = settled.data
    fixed = {"data": data.name}
    if data.root and not DATA_SETS[data.name].like_omniglot:
        fixed["data.root"] = data.root
    if "experiment" not in map(key_of, job.overrides):
        fixed["experiment"] = settled.preset
    unneeded = [*_UNNEEDED, *([] if data.root else ["data.root"])]
    for kind in KINDS:
        if target := getattr(settled, kind)._target_:
            # Unquoted, a comma would make a sweep of it.
            fixed[kind] = f'"{target}"' if "," in target else target
            unneeded.append(f"{kind}._target_")
    typed = [each for each in job.overrides if key_of(each) not in (*unneeded, *fixed)]
    return shlex.join(["fedmeta", "run", *(f"{k}={value}" for k, value in fixed.items()), *typed])
