"""Opening the runtime that a config names."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fedmeta.config.schema import Config
from fedmeta.core.extras import require
from fedmeta.core.progress import Progress
from fedmeta.runtime.local import open_local
from fedmeta.runtime.machine import Cluster, Machine, Workload


@contextmanager
def cluster_for(configs: Sequence[Config], progress: Progress) -> Iterator[Cluster | None]:
    """Yield the cluster of jobs with the same runtime, or None if they need none."""
    if not configs or configs[0].runtime.local:
        yield None
        return
    require("ray", "ray", "runtime=ray")
    from fedmeta.runtime.ray.cluster import open_cluster

    with open_cluster(configs, progress) as cluster:
        yield cluster


@contextmanager
def open_machine(
    experiment: Workload, progress: Progress, shared: Cluster | None = None
) -> Iterator[Machine]:
    """Yield a warm machine for the experiment, on the `shared` cluster if there is one."""
    with cluster_for([] if shared else [experiment.config], progress) as opened:
        if cluster := shared or opened:
            yield cluster.machine(experiment, progress)
        else:
            with open_local(experiment, progress) as machine:
                yield machine
