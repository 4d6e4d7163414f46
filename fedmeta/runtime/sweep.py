"""Several runs from one command. Started again on the same folder, a sweep goes on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedmeta.config.compose import Job, compose_sweep, restore
from fedmeta.config.overrides import key_of
from fedmeta.config.schema import Config
from fedmeta.errors import RunError
from fedmeta.files import user_path
from fedmeta.progress import Progress
from fedmeta.result import Result
from fedmeta.runs.folder import RunFolder
from fedmeta.runtime.experiment import Experiment
from fedmeta.runtime.jobs import MACHINE_KEYS, new_output_folder, resume, start


def plan_sweep(arguments: Sequence[str], progress: Progress) -> list[Job]:
    """Give each job a numbered folder, and check all of them before the first one trains."""
    jobs = compose_sweep(arguments)
    settled = _settle([job.config for job in jobs], progress)
    default = None if jobs[0].config.out else new_output_folder(jobs[0].config)
    for number, (job, config) in enumerate(zip(jobs, settled, strict=True)):
        parent = default or user_path(str(job.config.out))
        if RunFolder(parent).started:
            raise RunError(f"{parent} holds a run. Give the sweep another folder, with out=DIR.")
        folder = RunFolder(parent / str(number))
        if not (folder.started and _outcome(restore(folder.manifest().config)) == _outcome(config)):
            folder.require_unused()
        job.config.out = str(folder.path)
    return jobs


def run_job(job: Job, progress: Progress) -> Result:
    """Start a job of `plan_sweep`, or finish it if it was started before."""
    path = Path(str(job.config.out))
    if not RunFolder(path).started:
        return start(job, progress)
    return resume(
        path, [given for given in job.overrides if key_of(given) in MACHINE_KEYS], progress
    )


def _settle(configs: list[Config], progress: Progress) -> list[Config]:
    """Prepare each config, fixing `data=auto` in place so that all jobs get the same data."""
    sources: dict[tuple[str, str | None], tuple[str, str | None]] = {}
    settled = []
    for config in configs:
        asked = config.data.name, config.data.root
        config.data.name, config.data.root = sources.get(asked, asked)
        settled.append(Experiment.prepare(config, progress).config)
        sources[asked] = settled[-1].data.name, settled[-1].data.root
        config.data.name, config.data.root = sources[asked]
    return settled


def _outcome(config: Config) -> Config:
    """Blank the settings that cannot change a result."""
    return replace(config, out=None, workers=None, cache=True, data=replace(config.data, root=None))
