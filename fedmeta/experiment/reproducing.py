"""The command that a run stores to reproduce itself."""

import shlex

from fedmeta.config.compose import Job
from fedmeta.config.overrides import key_of
from fedmeta.config.plugin import KINDS
from fedmeta.config.schema import Config

_UNNEEDED = ("out", "runtime.address", "ledger.path")
_FOUND_ANYWHERE = ("omniglot", "glyphs")


def command_for(job: Job, settled: Config) -> str:
    """Say what `auto` and the preset came to, and name the user's files from any folder."""
    data = settled.data
    fixed = {"data": data.name}
    if data.root and data.name not in _FOUND_ANYWHERE:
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
