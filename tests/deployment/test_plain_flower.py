"""The kit's app under Flower's own commands, with none of fedmeta's."""

import json

import pytest

import fedmeta
from fedmeta.storage.folder import RunFolder

pytestmark = pytest.mark.slow

SETTINGS = ["experiment=smoke", "federation.clients=2", "pretrain.rounds=1"]


@pytest.fixture(scope="module")
def kits(spawn, tmp_path_factory):
    kits = tmp_path_factory.mktemp("plain") / "fed"
    options = ["--host", "localhost", "--clients", 2, "--sample", "glyphs"]
    spawn("fedmeta", "deploy", "init", kits, *options).finish()
    for file in kits.glob("*/client.toml"):
        text = file.read_text().replace("steps = 2000", "steps = 2")
        file.write_text(text.replace("episodes = 40", "episodes = 1"))
    return kits


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    brief = ["eval.episodes=1", "eval.adapters=[finetune]", f"out={tmp_path_factory.mktemp('run')}"]
    return fedmeta.run(
        [*SETTINGS, "data=glyphs", "attack=none", "defense=bound", *brief], quiet=True
    )


@pytest.mark.parametrize("runtime", ["deployment", "simulation"])
def test_flwr_run_gives_the_same_weights(kits, simulated, spawn, free_port, tmp_path, runtime):
    port, home = free_port(), {"FLWR_HOME": tmp_path}
    address = f"127.0.0.1:{port}"
    (tmp_path / "config.toml").write_text(
        f'[superlink.own]\naddress = "{address}"\ninsecure = true\n'
    )
    flags = ["--insecure", "--port", port, "--disable-runtime-dependency-installation"]
    config = f"overrides={json.dumps(' '.join([*SETTINGS, 'out=run']))}"
    if runtime == "simulation":
        pytest.importorskip("ray")
        flags.append("--simulation")
        home["RAY_ADDRESS"] = "local"  # or Flower joins the last `ray start`, even a dead one
        nodes = "num-supernodes=2 client-resources-num-cpus=1"
        options = ["--run-config", f'{config} kits="{kits}"', "--federation-config", nodes]
    else:
        options = ["--run-config", config]
    daemons = [spawn("flower-superlink", *flags, cwd=tmp_path, **home)]
    daemons[0].until("Uvicorn running")
    for kit in kits.glob("client-*") if runtime == "deployment" else []:
        line = ["--insecure", "--superlink", address, "--port", free_port()]
        daemons.append(spawn("flower-supernode", *line, "--node-config", f'kit="{kit}"', **home))

    said = spawn(
        "flwr", "run", kits / "server" / "app", "own", "--stream", *options, **home
    ).finish()
    for daemon in daemons:
        daemon.kill()
    assert "Round 1 of 1: 2 of 2 clients" in said
    summary = RunFolder(tmp_path / "run").summary()
    assert summary["weights_sha256"] == simulated.weights_sha256
    assert [row["fault"] for row in summary["clients"]] == [None, None]
