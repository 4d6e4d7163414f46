"""How many workers of which size a cluster's nodes can hold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fedmeta.config.checks import workers_per_gpu
from fedmeta.config.schema import Config
from fedmeta.core.errors import ConfigError
from fedmeta.core.progress import counted

_GPU_UNITS = 10_000  # Ray counts resources in these
_LEAST_USE = 0.85  # of the cores, below which workers are made smaller


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int


@dataclass(frozen=True)
class Placement:
    workers: int
    cpus: int  # each
    gpus: int = 0  # each, or shared by `sharing` workers
    sharing: int = 1

    @property
    def gpu_request(self) -> float:
        return math.floor(self.gpus * _GPU_UNITS / self.sharing) / _GPU_UNITS

    @property
    def size(self) -> str:
        cpus = counted(self.cpus, "CPU")
        gpus = f"1/{self.sharing} GPU" if self.sharing > 1 else counted(self.gpus, "GPU")
        return f"{cpus} and {gpus}" if self.gpus else cpus


def place(configs: Sequence[Config], nodes: Sequence[Node]) -> Placement:
    """Size the workers that some jobs share. Ray would wait for ever for ones that cannot fit."""
    asked, runtime = configs[0].workers, configs[0].runtime
    gpus = math.ceil(runtime.gpus_per_worker)
    sharing = (workers_per_gpu(runtime.gpus_per_worker) or 1) if gpus == 1 else 1

    def room(cpus: int) -> int:
        return sum(
            min(node.cpus // cpus, node.gpus // gpus * sharing if gpus else node.cpus)
            for node in nodes
        )

    least = runtime.cpus_per_worker or 1
    if room(least) < (asked or 1):
        have = "; ".join(f"{counted(n.cpus, 'CPU')}, {counted(n.gpus, 'GPU')}" for n in nodes)
        raise ConfigError(
            f"The cluster can never hold {counted(asked or 1, 'worker')} of "
            f"{Placement(0, least, gpus, sharing).size}: it has room for {room(least)}. Its nodes "
            f"have: {have}. Lower workers, runtime.cpus_per_worker or runtime.gpus_per_worker."
        )

    def fits(cpus: int) -> bool:
        if asked or gpus:
            return room(cpus) >= (asked or room(1))
        return room(cpus) * cpus >= _LEAST_USE * room(1)

    # A client's meta-batch runs on one worker's threads.
    useful = max(max(c.pretrain.meta_batch, c.attack.meta_batch * c.attacked) for c in configs)
    useful *= max(config.threads or 1 for config in configs)
    cpus = runtime.cpus_per_worker or max(filter(fits, range(1, useful + 1)))
    workers = asked or min(room(cpus), sum(c.federation.cohorts * c.per_round for c in configs))
    return Placement(workers, cpus, gpus, sharing)
