"""Running a sweep's jobs. Started again on the same folder, a sweep goes on."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from fedmeta.config.overrides import is_among, is_argument, key_of
from fedmeta.core.errors import FedmetaError, RunError
from fedmeta.core.files import write_atomically
from fedmeta.core.progress import Progress
from fedmeta.core.result import ComparedRuns, FinishedRun
from fedmeta.experiment.consent import naming_again
from fedmeta.experiment.planning import Planned
from fedmeta.experiment.simulation import MACHINE_KEYS, resume, start
from fedmeta.reports.comparing.observations import runs_in
from fedmeta.reports.comparing.page import compare
from fedmeta.runtime.launch import cluster_for
from fedmeta.runtime.machine import Cluster

_MOST_AT_ONCE = 64  # each job holds its data, some 50 MB
_FREE_KEYS = (*MACHINE_KEYS, "timeout.*", "tensorboard")

End = tuple[Planned, FinishedRun | FedmetaError]
Ends = Iterator[End]
Runner = Callable[[Sequence[Planned], Progress], Ends]
Show = Callable[[FinishedRun | ComparedRuns], None]


@dataclass
class SweepRun:
    """The jobs that a sweep has run so far, in one batch or in several."""

    runner: Runner
    progress: Progress
    show: Show  # gets each job as it ends, and then the comparison
    plan: list[Planned] = field(default_factory=list)
    failed: dict[Path, str] = field(default_factory=dict)  # why, by the job's folder

    def run(self, batch: Sequence[Planned]) -> None:
        self.plan += batch
        for planned, end in self.runner(batch, self.progress):
            if isinstance(end, FedmetaError):
                self.progress.warn(f"The job in {planned.folder.path} failed. {end}")
                self.failed[planned.folder.path] = str(end)
            else:
                self.show(end)

    def conclude(self) -> ComparedRuns:
        """Compare all runs in the sweep's folder. Then raise `RunError` if any job has failed."""
        homes, folders = homes_of(self.plan), [each.folder for each in self.plan]
        used = list(filter(runs_in, homes))
        try:
            comparison = compare(used, homes[0], self.progress, self.failed)
        except RunError as error:  # no job has a row to judge by; their own reports stand
            if used:
                self.progress.warn(str(error))
            runs = [FinishedRun(each.path, each.summary()) for each in folders if each.finished]
            comparison = ComparedRuns(homes[0], runs, [], [], {r.folder: str(error) for r in runs})
        else:
            self.show(comparison)
        if self.failed:
            which = ", ".join(map(str, self.failed))
            raise RunError(f"{len(self.failed)} of {len(folders)} jobs failed: {which}.")
        return comparison


def unfinished(plan: Sequence[Planned], progress: Progress) -> list[Planned]:
    left = [each for each in plan if each.is_new or each.folder.needs_resuming()]
    if skipped := len(plan) - len(left):
        progress.note(f"Already finished: {skipped} of {len(plan)} jobs.")
    return left


def run_jobs(plan: Sequence[Planned], progress: Progress) -> Ends:
    """Yield each unfinished job as it ends. Jobs that share a cluster run at once."""
    common = set.intersection(*(set(each.job.overrides) for each in plan))
    numbers = {each.folder.path: number for number, each in enumerate(plan, 1)}

    def run(planned: Planned, cluster: Cluster | None) -> End:
        number = numbers[planned.folder.path]
        settings = " ".join(each for each in planned.job.overrides if each not in common)
        progress.note(f"\nJob {number} of {len(plan)}: {settings}")
        reporter = progress.beside(f"Job {number}") if cluster else progress
        try:
            return planned, run_job(planned, reporter, cluster)
        except FedmetaError as error:
            return planned, error

    left, first = unfinished(plan, progress), plan[0].job.config
    configs = [each.job.config for each in left]
    alike = all((c.runtime, c.workers) == (first.runtime, first.workers) for c in configs)
    with cluster_for(configs if alike else [], progress) as cluster:
        if cluster is None:
            yield from (run(planned, None) for planned in left)
            return
        # A thread only steers its job, so the run folders stay here and need no shared disk.
        threads = ThreadPoolExecutor(min(cluster.workers + 1, _MOST_AT_ONCE), "fedmeta-job")
        try:
            ends = [threads.submit(run, planned, cluster) for planned in left]
            yield from (end.result() for end in as_completed(ends))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)


def run_job(planned: Planned, progress: Progress, cluster: Cluster | None) -> FinishedRun:
    """Start a job, or finish it. Drawing would take longer than many a job, so none is drawn."""
    job, folder = planned.job, planned.folder
    try:
        if planned.is_new:
            return start(job, progress, cluster, drawn=False, sweep=planned.sweep)
        free = [each for each in job.overrides if is_among(key_of(each), _FREE_KEYS)]
        own = [each for each in job.overrides if is_argument(key_of(each))]
        arguments = [*free, *own, *naming_again(job.config)]
        return resume(folder.path, arguments, progress, cluster, drawn=False)
    except FedmetaError as error:
        if folder.started and not folder.finished:
            with suppress(OSError):
                write_atomically(folder.failure, str(error).encode(errors="replace"))
        raise


def homes_of(plan: Sequence[Planned]) -> list[Path]:
    return list(dict.fromkeys(each.folder.path.parent for each in plan))
