"""Several runs from one command."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedmeta.config.compose import Job, compose_sweep
from fedmeta.progress import Progress
from fedmeta.runs.folder import RunFolder
from fedmeta.runtime.experiment import Experiment
from fedmeta.runtime.jobs import new_output_folder


def plan_sweep(arguments: Sequence[str], progress: Progress) -> list[Job]:
    """Give each job a numbered folder, and check all of them before the first one trains."""
    jobs = compose_sweep(arguments)
    if jobs[0].config.out:
        for job in _numbered(jobs):
            RunFolder(Path(str(job.config.out)).expanduser()).require_unused()
    # `data=auto` is settled once, so that the jobs cannot end up on different data sets.
    settled: dict[tuple[str, str | None], tuple[str, str | None]] = {}
    for job in jobs:
        data = job.config.data
        asked = data.name, data.root
        data.name, data.root = settled.get(asked, asked)
        found = Experiment.prepare(job.config, progress).config.data
        data.name, data.root = settled[asked] = found.name, found.root
    return _numbered(jobs, None if jobs[0].config.out else str(new_output_folder(jobs[0].config)))


def _numbered(jobs: list[Job], parent: str | None = None) -> list[Job]:
    folders = [Path(parent or str(job.config.out), str(number)) for number, job in enumerate(jobs)]
    return [
        replace(job, config=replace(job.config, out=str(folder)))
        for job, folder in zip(jobs, folders, strict=True)
    ]
