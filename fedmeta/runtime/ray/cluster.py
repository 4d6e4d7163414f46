"""Starting or joining Ray, and placing the workers."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import ray

from fedmeta.config.schema import Config
from fedmeta.core.errors import ConfigError, RunError
from fedmeta.core.progress import Progress, counted
from fedmeta.core.workers import available_cores
from fedmeta.runtime.machine import Machine, Workload
from fedmeta.runtime.ray.machine import RayMachine
from fedmeta.runtime.ray.placement import Node, place
from fedmeta.runtime.ray.pool import Pool

_KNOCK_SECONDS = 5
_STRAGGLER_SECONDS = 20
# A head speaks gRPC, so it answers this greeting with a frame of that type. The dashboard does not.
_HTTP2_PREFACE, _HTTP2_SETTINGS = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\x04"


@dataclass(frozen=True)
class RayCluster:
    pool: Pool

    @property
    def workers(self) -> int:
        return self.pool.placement.workers

    def machine(self, experiment: Workload, progress: Progress) -> Machine:
        return RayMachine(self.pool, experiment, progress)


@contextmanager
def open_cluster(configs: Sequence[Config], progress: Progress) -> Iterator[RayCluster]:
    config = configs[0]
    with _connected(config, progress):
        resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        nodes = [Node(int(each.get("CPU", 0)), int(each.get("GPU", 0))) for each in resources]
        with closing(Pool(place(configs, nodes), config.timeout.connect, progress)) as pool:
            with progress.task("Start the workers", 0):
                pool.wait(_STRAGGLER_SECONDS)
            progress.note(_describe(pool))
            yield RayCluster(pool)


@contextmanager
def _connected(config: Config, progress: Progress) -> Iterator[None]:
    if ray.is_initialized():  # the caller's own session, which stays up
        yield
        return
    address = config.runtime.address
    if address not in (None, "auto"):
        _knock(str(address))
    # As with threads, a user may ask for more workers than there are cores.
    cpus = max(available_cores(), (config.workers or 1) * (config.runtime.cpus_per_worker or 1))
    options: dict[str, Any] = {} if address else {"num_cpus": cpus, "include_dashboard": False}
    # Keeps a worker that asks for no GPU from seeing any, and Ray from warning of a change.
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with progress.task("Join Ray" if address else "Start Ray", 0):
            # With no address, Ray would join whatever `ray start` last recorded, even if dead.
            ray.init(
                address or "local", logging_level=logging.ERROR, log_to_driver=False, **options
            )
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise RunError(f"Cannot use Ray at {address or 'this machine'}: {error}") from error
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray replaces it
    try:
        yield
    finally:
        ray.shutdown()


def _knock(address: str) -> None:
    """Fail at once where Ray would try for minutes."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16) or "/" in host:
        raise ConfigError(
            f"runtime.address={address} must be `auto`, or the head's HOST:PORT as `ray start` "
            "prints it. From outside the cluster, use `ray job submit`."
        )
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _KNOCK_SECONDS) as head:
            if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
                head.sendall(_HTTP2_PREFACE)
                if head.recv(9)[3:4] != _HTTP2_SETTINGS:
                    raise OSError("that port is not a head's, which is usually 6379")
    except (OSError, UnicodeError) as error:
        raise RunError(
            f"No Ray cluster answers at {address}: {getattr(error, 'strerror', None) or error}. "
            "Start one with `ray start --head`, correct runtime.address, or use runtime=local."
        ) from error


def _describe(pool: Pool) -> str:
    size, placed = pool.placement, sorted(pool.placed.values(), key=lambda w: (w.host, w.node))
    lines = [f"Placement: {counted(size.workers, 'worker')} of {size.size}."]
    for (host, node), group in groupby(placed, lambda where: (where.host, where.node)):
        each = [f"{w.process}" + (f" (GPU {','.join(w.gpus)})" if w.gpus else "") for w in group]
        lines.append(f"  {host}, node {node[:8]}: process {', '.join(each)}")
    if waiting := size.workers - len(placed):
        lines.append(f"  {waiting} more will join when the cluster has room.")
    return "\n".join(lines)
