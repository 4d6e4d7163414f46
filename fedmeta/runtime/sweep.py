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
    # Preparing also settles `data=auto`, so that no job can fall back on its own later.
    jobs = [replace(job, config=Experiment.prepare(job.config, progress).config) for job in jobs]
    return _numbered(jobs, None if jobs[0].config.out else str(new_output_folder(jobs[0].config)))


def _numbered(jobs: list[Job], parent: str | None = None) -> list[Job]:
    folders = [Path(parent or str(job.config.out), str(number)) for number, job in enumerate(jobs)]
    return [
        replace(job, config=replace(job.config, out=str(folder)))
        for job, folder in zip(jobs, folders, strict=True)
    ]
