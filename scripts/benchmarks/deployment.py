"""A deployment's round on loopback, through nginx and over TLS. It uses only the commands."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from fedmeta.core.errors import RunError

from .table import Row
from .timing import FEDMETA, free_port, scratch_folder

_SETTLING_ROUNDS = 2  # in which clients join, and load what they need


def measure(checkout: Path, clients: int, data: str, overrides: Sequence[str]) -> Iterator[Row]:
    if not (checkout / "fedmeta").is_dir():  # or the installed one would be timed in its place
        raise RunError(f"{checkout} is not a checkout of fedmeta.")
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    with scratch_folder() as folder, ExitStack() as stack:

        def deploy(*words: object, name: str) -> "subprocess.Popen[bytes]":
            log = stack.enter_context((folder / f"{name}.log").open("wb"))
            line = [*FEDMETA, "deploy", *map(str, words)]
            process = subprocess.Popen(line, cwd=folder, env=environment, stdout=log, stderr=log)
            stack.callback(process.wait)
            stack.callback(process.send_signal, signal.SIGTERM)
            return process

        def until(process: "subprocess.Popen[bytes]", name: str, pattern: str) -> float:
            while True:
                has_ended, said = process.poll() is not None, (folder / f"{name}.log").read_text()
                if re.search(pattern, said):
                    return time.perf_counter()
                if has_ended:
                    raise RunError(f"The {name} has ended:\n{said[-4000:]}")
                time.sleep(0.1)

        options = ["--port", free_port(), "--control-port", free_port(), "--sample", data]
        init = deploy(
            "init", "fed", "--host=localhost", f"--clients={clients}", *options, name="init"
        )
        until(init, "init", "deploy submit")
        server = deploy("server", "fed/server", name="server")
        for index in range(clients):
            file = folder / f"fed/client-{index}/client.toml"
            # The hand-over is not timed, so it need not take minutes.
            file.write_text(
                re.sub(r"(?m)^(steps|episodes) = (2000|40)$", r"\1 = 2", file.read_text())
            )
            deploy("client", file.parent, name=f"client-{index}")
        for index in range(clients):
            until(server, "server", f"client-{index} is connected")
        run = deploy("submit", "fed/server", *overrides, name="run")
        first = until(run, "run", f"Round {_SETTLING_ROUNDS} of")
        last = until(run, "run", r"Round (\d+) of \1:")
        until(run, "run", "weights_sha256: .*\n")
        said = (folder / "run.log").read_text()
    rounds = len(re.findall(r"Round \d+ of", said)) - _SETTLING_ROUNDS
    print(*re.findall("weights_sha256: .*", said))
    yield Row(
        f"A round, of {rounds} timed",
        [(last - first) / rounds],
        "s",
        ("<", 2) if clients == 3 else None,
    )
