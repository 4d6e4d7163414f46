"""Several runs from one command. Started again on the same folder, a sweep goes on."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress

from fedmeta.config.overrides import is_among, key_of
from fedmeta.errors import FedmetaError, RunError
from fedmeta.experiment.planning import Planned, plan_sweep
from fedmeta.experiment.simulation import MACHINE_KEYS, resume, start
from fedmeta.files import write_atomically
from fedmeta.progress import Progress
from fedmeta.reports.comparing.folders import compare
from fedmeta.reports.comparing.observations import runs_in
from fedmeta.result import Comparison, Result
from fedmeta.runtime.launch import cluster_for
from fedmeta.runtime.machine import Cluster
from fedmeta.storage.folder import holding

__all__ = ["plan_sweep", "run_sweep"]

_MOST_AT_ONCE = 64  # each job holds its data, some 50 MB
_FREE_KEYS = (*MACHINE_KEYS, "timeout.*", "tensorboard")


def run_sweep(
    plan: Sequence[Planned],
    progress: Progress,
    show: Callable[[Result | Comparison], None] = lambda _: None,
) -> Comparison:
    """Finish the jobs, and compare all runs in the sweep's folder. `show` gets each as it ends.

    Raises:
        RunError: A job failed. The others have run, and are compared.
    """
    homes = list(dict.fromkeys(each.folder.path.parent for each in plan))
    failed = {}
    with ExitStack() as stack:
        for home in homes:  # a second sweep would take the same free numbers
            stack.enter_context(holding(home))
        for number, end in _run_jobs(plan, progress):
            if isinstance(end, FedmetaError):
                progress.warn(f"Job {number} failed. {end}")
                failed[plan[number - 1].folder.path] = str(end)
            else:
                show(end)
        try:
            comparison = compare(list(filter(runs_in, homes)), homes[0], progress, failed)
        except RunError as error:  # no job has a row to judge by; their own reports stand
            progress.warn(str(error))
            runs = [Result(e.folder.path, e.folder.summary()) for e in plan if e.folder.finished]
            comparison = Comparison(homes[0], runs, [], [], {r.folder: str(error) for r in runs})
        else:
            show(comparison)
    if failed:
        raise RunError(f"{len(failed)} of {len(plan)} jobs failed: {', '.join(map(str, failed))}.")
    return comparison


def _run_jobs(
    plan: Sequence[Planned], progress: Progress
) -> Iterator[tuple[int, Result | FedmetaError]]:
    """Yield each job's number, from 1, and its end. Jobs that share a cluster run at once."""
    common = set.intersection(*(set(each.job.overrides) for each in plan))

    def run(
        number: int, reporter: Progress, cluster: Cluster | None
    ) -> tuple[int, Result | FedmetaError]:
        planned = plan[number - 1]
        settings = " ".join(each for each in planned.job.overrides if each not in common)
        progress.note(f"\nJob {number} of {len(plan)}: {settings}")
        try:
            return number, _run_job(planned, reporter, cluster)
        except FedmetaError as error:
            if planned.folder.started and not planned.folder.finished:
                with suppress(OSError):
                    write_atomically(planned.folder.failure, str(error).encode(errors="replace"))
            return number, error

    numbers = [n for n, each in enumerate(plan, 1) if each.is_new or not each.folder.finished]
    if skipped := len(plan) - len(numbers):
        progress.note(f"Already finished: {skipped} of {len(plan)} jobs.")
    left, first = [plan[number - 1].job.config for number in numbers], plan[0].job.config
    alike = all((c.runtime, c.workers) == (first.runtime, first.workers) for c in left)
    with cluster_for(left if alike else [], progress) as cluster:
        if cluster is None:
            yield from (run(number, progress, None) for number in numbers)
            return
        # A thread only steers its job, so the run folders stay here and need no shared disk.
        threads = ThreadPoolExecutor(min(cluster.workers + 1, _MOST_AT_ONCE), "fedmeta-job")
        try:
            ends = [threads.submit(run, n, progress.beside(f"Job {n}"), cluster) for n in numbers]
            yield from (end.result() for end in as_completed(ends))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)


def _run_job(planned: Planned, progress: Progress, cluster: Cluster | None) -> Result:
    """Start a job, or finish it. Drawing would take longer than many a job, so none is drawn."""
    job = planned.job
    if planned.is_new:
        return start(job, progress, cluster, drawn=False)
    free = [each for each in job.overrides if is_among(key_of(each), _FREE_KEYS)]
    arguments = [f"runtime={job.config.runtime.name}", *free]
    return resume(planned.folder.path, arguments, progress, cluster, drawn=False)
