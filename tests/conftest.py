import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

import fedmeta
from fedmeta.data import glyphs, omniglot
from fedmeta.data.split import make_split
from fedmeta.learning.conv4 import Conv4
from fedmeta.learning.engine import create_engine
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
    for file in [*cache.glob("data/*"), *cache.glob("pretrained/*/*"), *cache.glob("prepared/*")]:
        file.unlink()


@pytest.fixture(autouse=True)
def no_download(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(omniglot, "URL", (tmp_path_factory.getbasetemp() / "nowhere").as_uri())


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
    return ["experiment=smoke", "data=glyphs", "cache=false"]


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
    monkeypatch.setattr("fedmeta.runtime.jobs.write_report", lambda *_: None)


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


@pytest.fixture
def content_of():
    """Return every file under a folder, to show that nothing changed."""
    return lambda folder: {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
