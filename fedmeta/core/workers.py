"""The threads that do the arithmetic. Engines release the GIL, so threads fill the cores."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from typing import Self, TypeVar

Item = TypeVar("Item")
Value = TypeVar("Value")

_thread = threading.local()


class Stopped(BaseException):
    """Ends work whose pool is closing. Not an `Exception`: no handler may take it for a fault."""


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def raise_if_stopped() -> None:
    """Let a long task on a worker thread end promptly when its pool closes."""
    stop = getattr(_thread, "stop", None)
    if stop is not None and stop.is_set():
        raise Stopped


class Workers:
    """A pool shared by every client and by evaluation. Results never depend on its size."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(
            count, "fedmeta-worker", initializer=setattr, initargs=(_thread, "stop", self._stop)
        )

    def __enter__(self) -> Self:
        # Here, since the batched engine's check needs only NumPy and PyTorch.
        from threadpoolctl import threadpool_limits

        # BLAS's own threads would spin against ours over very small products.
        self._blas_limit = threadpool_limits(1, user_api="blas")
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        self._blas_limit.restore_original_limits()

    def close(self) -> None:
        """Stop the tasks, and wait until the threads have ended."""
        self.stop()
        self._pool.shutdown()

    def stop(self) -> None:
        """Make running and queued tasks raise `Stopped`."""
        self._stop.set()

    def map(self, task: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[Value]:
        """Run `task` on each item, yielding the results in the items' order."""

        def run(item: Item) -> Value:
            raise_if_stopped()
            return task(item)

        return self._pool.map(run, items)

    def interleave(self, tasks: Iterable[Iterator[None]]) -> None:
        """Run generators to their ends, each going to the back of the queue when it yields.

        Taking turns keeps two cores busy to the end of five equal tasks.
        """

        def advance(task: Iterator[None]) -> Iterator[None] | None:
            raise_if_stopped()
            return task if next(task, StopIteration) is None else None

        pending = {self._pool.submit(advance, task) for task in tasks}
        while pending:
            done, pending = wait(pending, return_when=FIRST_COMPLETED)
            unfinished = (future.result() for future in done)
            pending |= {self._pool.submit(advance, task) for task in unfinished if task}
