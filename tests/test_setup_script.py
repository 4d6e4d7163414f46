"""`scripts/setup` in a folder of its own, with a stand-in for PyTorch and no package index."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "scripts" / "setup"


@pytest.mark.slow
def test_a_python_with_no_wheel_leaves_nothing_and_a_failed_environment_is_replaced(tmp_path):
    (tmp_path / "scripts").mkdir()
    shutil.copy(SCRIPT, tmp_path / "scripts")
    (tmp_path / "scripts" / "constraints.txt").write_text("torch==0.0.1\n")
    (tmp_path / "pyproject.toml").write_text("")
    offline = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}

    def setup():
        environment = {"PATH": os.environ["PATH"], "PYTHON": sys.executable, **offline}
        line = [tmp_path / "scripts" / "setup"]
        return subprocess.run(line, env=environment, capture_output=True, text=True).stderr

    assert "Found no Python that can install torch==0.0.1" in setup()
    assert not (tmp_path / ".venv").exists()

    with zipfile.ZipFile(tmp_path / "torch-0.0.1-py3-none-any.whl", "w") as wheel:
        about = "Metadata-Version: 2.1\nName: torch\nVersion: 0.0.1\n"
        wheel.writestr("torch-0.0.1.dist-info/METADATA", about)
        wheel.writestr("torch-0.0.1.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv" / "failed").touch()
    assert "Installing fedmeta into .venv" in setup()
    assert not (tmp_path / ".venv" / "failed").exists()
