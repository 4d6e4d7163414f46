"""The SuperNode that `fedmeta deploy client` starts, in its kit's folder.

Flower runs each message in a new Python, which takes seconds to load. Here a process that has
loaded everything forks for each message instead.
"""

import importlib
import multiprocessing
import os
import secrets
import socket
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from fedmeta.deployment.client_app import holdings_of
from fedmeta.deployment.kits import open_client_kit
from fedmeta.deployment.log import Log
from fedmeta.deployment.pki import write_private
from fedmeta.deployment.processes import CANNOT_START, end_with_parent
from fedmeta.errors import FedmetaError
from fedmeta.flower_internals import supernode
from fedmeta.learning.models.conv4 import Conv4
from fedmeta.learning.timing import warm_engine

_FORK = multiprocessing.get_context("fork")


def main() -> None:
    log = Log()
    try:
        kit = open_client_kit(Path())
        holdings_of(kit)
        importlib.import_module("fedmeta.flower_internals.secagg")
        warm_engine("cpu", Conv4(2))  # compiles now, and not against a time-out
    except (FedmetaError, OSError) as error:
        log.warn(str(error))
        sys.exit(CANNOT_START)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # Without it, any user of this machine could take a message and answer for the client.
    secret = kit.state / "executor.secret"
    secret.unlink(missing_ok=True)
    write_private(secret, secrets.token_hex().encode())

    arrivals, announce = _FORK.Pipe(duplex=False)
    executor = _FORK.Process(target=_execute, args=(arrivals, f"127.0.0.1:{port}", secret))
    executor.start()  # before this process has threads
    threading.Thread(target=_end_after, args=(executor,), daemon=True).start()
    arguments = [
        *("--superlink", kit.settings.address),
        *("--root-certificates", "ca.crt", "--auth-supernode-private-key", "node.key"),
        *("--host", "127.0.0.1", "--port", str(port), "--node-config", 'kit="."'),
        *("--isolation", "process", "--superexec-auth-secret-file", str(secret)),
        # After that the client waits for the server itself, and without a growing pause.
        *("--max-wait-time", "10"),
    ]
    log.note("Ready.")
    try:
        supernode.run_supernode(
            arguments, kit.settings.bundle_sha256, lambda: announce.send_bytes(b""), log.warn
        )
    except Exception:
        traceback.print_exc()
        os._exit(1)
    finally:
        os._exit(0)  # Flower's threads and the executor would outlive a plain return


def _end_after(executor: multiprocessing.process.BaseProcess) -> None:
    executor.join()
    os._exit(1)


def _execute(arrivals: "Connection[None, None]", address: str, secret: Path) -> None:
    end_with_parent()
    while True:
        arrivals.recv_bytes()
        if token := supernode.acquire_task(address, secret):
            task = _FORK.Process(target=_run_task, args=(address, token))
            task.start()
            task.join()


def _run_task(address: str, token: str) -> None:
    end_with_parent()
    np.random.seed()  # SecAgg+ rounds by it, and every fork would repeat the same draws
    supernode.run_clientapp(address, token, insecure=True)


if __name__ == "__main__":
    main()
