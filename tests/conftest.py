import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

import fedmeta
from fedmeta.data.sets import glyphs, omniglot
from fedmeta.data.split import make_split
from fedmeta.learning.choice import create_engine
from fedmeta.learning.models.conv4 import Conv4
from fedmeta.workers import Workers

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")

REAL_DATA = os.environ.pop("FEDMETA_DATA", None)


def pytest_configure(config):
    """Keep the tests' caches apart from the user's, with compiled kernels kept between runs."""
    os.environ["FEDMETA_CACHE"] = str(config.cache.mkdir("fedmeta"))


@pytest.fixture(scope="session", autouse=True)
def fresh_caches():
    """Start without results that earlier code may have cached."""
    cache = Path(os.environ["FEDMETA_CACHE"])
    for pattern in ("data/*", "pretrained/*/*", "prepared/*", "attacks/*"):
        for file in cache.glob(pattern):
            file.unlink()


@pytest.fixture(autouse=True)
def no_download(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(omniglot, "URL", (tmp_path_factory.getbasetemp() / "nowhere").as_uri())


@pytest.fixture(autouse=True)
def own_ledgers(monkeypatch, tmp_path):
    """No test may spend a user's privacy budget, or another test's."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "user-data"))


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA:
        pytest.skip("FEDMETA_DATA does not name a copy of Omniglot")
    return Path(REAL_DATA)


@pytest.fixture(scope="session")
def images():
    return glyphs.load_glyphs()


@pytest.fixture(scope="session")
def split_of(images):
    defaults = {
        "seed": 0,
        "clients": 4,
        "attackers": [3],
        "targets": [glyphs.TARGET],
        "backdoor": glyphs.BACKDOOR,
        "share_backdoor": True,
    }
    return lambda **changes: make_split(images, **(defaults | changes))


@pytest.fixture(scope="session")
def split(split_of):
    return split_of()


@pytest.fixture(scope="session")
def engine():
    return create_engine("cpu", Conv4(5))


@pytest.fixture
def weights(engine):
    return engine.model.initialize(np.random.default_rng(0))


@pytest.fixture
def workers():
    with Workers(2) as pool:
        yield pool


@pytest.fixture(scope="session")
def smoke():
    return ["experiment=smoke", "data=glyphs", "cache=false", "engine=cpu"]


@pytest.fixture(scope="session")
def finished(smoke, tmp_path_factory):
    """One whole smoke run, for tests that only read it."""
    out = tmp_path_factory.mktemp("finished") / "run"
    return fedmeta.run([*smoke, "workers=2", f"out={out}"], quiet=True)


@pytest.fixture(scope="session")
def study(smoke, tmp_path_factory):
    """The study's parts at smoke size: all three cases, and traces."""
    out = tmp_path_factory.mktemp("study") / "run"
    parts = ["eval.cases=[a,b,c]", "eval.traces.episodes=1", "eval.adapters=[finetune]"]
    return fedmeta.run([*smoke, *parts, f"out={out}"], quiet=True)


@pytest.fixture
def no_report(monkeypatch):
    """Drawing is most of a short run's time."""
    monkeypatch.setattr("fedmeta.experiment.simulation.write_report", lambda *_: None)


@pytest.fixture
def run(smoke, tmp_path):
    """Run a smoke experiment with the least evaluation, in a new folder."""
    brief = ["eval.episodes=1", "eval.every=0", "eval.adapters=[finetune]"]

    def run(*overrides):
        out = tmp_path / f"run{len(list(tmp_path.glob('run*')))}"
        return fedmeta.run([*smoke, *brief, f"out={out}", *overrides], quiet=True)

    return run


@pytest.fixture
def command(tmp_path):
    def command(*arguments):
        line = [sys.executable, "-m", "fedmeta", *map(str, arguments)]
        return subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=300)

    return command


class Daemon:
    """A program in the background, whose output goes to a file."""

    def __init__(self, line, log, **options):
        self.log = log
        with log.open("wb") as file:
            self.process = subprocess.Popen(
                list(map(str, line)), stdout=file, stderr=file, start_new_session=True, **options
            )

    @property
    def said(self):
        return self.log.read_text()

    def until(self, pattern, after=0, seconds=240):
        """Wait for the output to match."""
        deadline = time.monotonic() + seconds
        while True:
            over = self.process.poll() is not None or time.monotonic() > deadline
            if found := re.search(pattern, self.said[after:]):
                return found
            assert not over, f"never said {pattern!r}:\n{self.said}"
            time.sleep(0.05)

    def finish(self, status=0):
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(400)
        assert self.process.returncode == status, self.said
        return self.said

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@pytest.fixture(scope="module")
def spawn(tmp_path_factory):
    """Start a `Daemon` that lasts until the module's end at most."""
    logs, daemons = tmp_path_factory.mktemp("logs"), []
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    def spawn(*line, cwd=logs, **environment):
        env = os.environ | {"PATH": path} | {key: str(value) for key, value in environment.items()}
        daemons.append(Daemon(line, logs / f"{len(daemons)}.log", cwd=cwd, env=env))
        return daemons[-1]

    yield spawn
    for daemon in reversed(daemons):
        if daemon.process.poll() is None:
            daemon.kill()


@pytest.fixture(scope="session")
def free_port():
    def free_port():
        with socket.create_server(("127.0.0.1", 0)) as probe:
            return probe.getsockname()[1]

    return free_port


@pytest.fixture
def content_of():
    """Return every file under a folder, to show that nothing changed."""
    return lambda folder: {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
