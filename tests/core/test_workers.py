import threading

import pytest

from fedmeta.core.workers import Stopped, raise_if_stopped


def test_stopping_ends_a_running_task(workers):
    started = threading.Event()

    def endless(_):
        started.set()
        while True:
            raise_if_stopped()

    results = workers.map(endless, [0])
    started.wait()
    workers.stop()
    with pytest.raises(Stopped):
        next(results)
