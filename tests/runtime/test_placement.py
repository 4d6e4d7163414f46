import pytest

from fedmeta.config.compose import compose_run
from fedmeta.core.errors import ConfigError
from fedmeta.runtime.ray.placement import Node, place

TWO_NODES = [Node(cpus=8, gpus=0), Node(cpus=16, gpus=2)]


def placed(*settings, nodes=TWO_NODES, jobs=1):
    config = compose_run(["runtime=ray", "federation.clients=20", *settings]).config
    return place([config] * jobs, nodes)


@pytest.mark.parametrize(
    ("settings", "workers", "size", "share"),
    [
        ([], 6, "4 CPUs", 0),  # the attack's meta-batch is 4
        (["attack=none"], 12, "2 CPUs", 0),
        (["workers=12"], 12, "2 CPUs", 0),
        (["federation.per_round=3"], 3, "4 CPUs", 0),
        (["runtime.cpus_per_worker=5"], 4, "5 CPUs", 0),
        (["runtime.gpus_per_worker=1"], 2, "4 CPUs and 1 GPU", 1),
        (["runtime.gpus_per_worker=2"], 1, "4 CPUs and 2 GPUs", 2),
        (["runtime.gpus_per_worker=0.25"], 8, "2 CPUs and 1/4 GPU", 0.25),
        (["runtime.gpus_per_worker=0.33"], 6, "2 CPUs and 1/3 GPU", 0.3333),
        (["runtime.gpus_per_worker=1/6"], 12, "1 CPU and 1/6 GPU", 0.1666),  # six must fit in one
    ],
)
def test_workers_fill_the_cluster(settings, workers, size, share):
    placement = placed(*settings)
    assert (placement.workers, placement.size, placement.gpu_request) == (workers, size, share)


def test_a_sweep_gets_workers_for_all_of_its_jobs():
    assert placed("federation.per_round=2", jobs=2).workers == 4


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (
            ["runtime.gpus_per_worker=3"],
            "never hold 1 worker of 1 CPU and 3 GPUs.* 16 CPUs, 2 GPUs",
        ),
        (["runtime.cpus_per_worker=17"], "never hold"),
        (["workers=5", "runtime.gpus_per_worker=1/2"], "room for 4"),
        (["runtime.gpus_per_worker=0.6"], "whole or 1/k"),
        (["runtime.gpus_per_worker=1.5"], "whole or 1/k"),
        (["runtime=local", "runtime.address=127.0.0.1:6379"], "Add runtime=ray"),
    ],
)
def test_what_can_never_be_placed_is_refused(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        placed(*settings)


def test_a_gpu_on_a_node_without_cpus_is_no_room():
    with pytest.raises(ConfigError, match="room for 0"):
        placed("runtime.gpus_per_worker=1", nodes=[Node(8, 0), Node(0, 4)])
