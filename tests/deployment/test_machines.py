"""A server and three clients over TLS, each in a network namespace where those are allowed."""

import json
import re
import shutil
import signal
import subprocess
import sys
import warnings
from contextlib import contextmanager, suppress
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import fedmeta
from fedmeta.core.files import write_atomically
from fedmeta.deployment import pki
from fedmeta.deployment.kits import open_server_kit
from fedmeta.deployment.link import TASK_TOKEN, loopback_files
from fedmeta.federation.flower_internals.control import build_fab_from_disk
from fedmeta.federation.messages import PROTOCOL, software
from fedmeta.models.conv4 import Conv4
from fedmeta.privacy import Ledger
from fedmeta.storage.checkpoints import load_checkpoint
from fedmeta.storage.folder import RunFolder

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not shutil.which("nginx") and not shutil.which("/usr/sbin/nginx"), reason="needs nginx"
    ),
]

HOSTS = ["server", "client-0", "client-1", "client-2", "outsider"]

OUTSIDER = """
import json, socket, ssl, sys, http.client
host, port, control_port, ca = sys.argv[1:]
answers = {}
for path, size in json.load(sys.stdin):
    link = http.client.HTTPSConnection(host, port, context=ssl.create_default_context(cafile=ca))
    body = b"\\x7a\\x00" * (size // 2)  # protobuf fields that nobody knows
    link.request("POST", path, body, {"content-type": "application/protobuf"})
    answer = link.getresponse()
    answers[path] = answer.status, answer.read().decode(errors="replace")
answers["control port"] = socket.socket().connect_ex((host, int(control_port)))
print(json.dumps(answers))
"""

NEIGHBOUR = """
import sys, httpx
url, secret, *routes = sys.argv[1:]
headers = {"content-type": "application/protobuf"}
if secret:
    headers["x-fedmeta-secret"] = secret
for route in routes:
    print(httpx.post(url + route, headers=headers, verify=False, trust_env=False).status_code)
"""

REPLY = """
import sys, httpx
from pathlib import Path
from flwr.proto.fleet_pb2 import PushMessagesRequest
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor
from fedmeta.deployment import pki
key, node = pki.read_node_key(Path("node.key")), int(Path("state/node-id").read_text())
request = PushMessagesRequest(node={"node_id": node})
request.messages_list.add().metadata.src_node_id = node + int(sys.argv[2])
signer, trust = NodeAuthHttpInterceptor(key, key.public_key()), pki.trusting(Path("ca.crt"))
fleet = FleetHttpClient(f"https://{sys.argv[1]}", interceptors=[signer], verify=trust)
try:
    fleet.PushMessages(request)
except httpx.HTTPStatusError as error:
    print(error.response.status_code)
"""


def wire(spawn):
    """Return the server's address, and for each host the words that run a command on it."""
    probe = subprocess.run("unshare -n ip link add type veth", shell=True, capture_output=True)
    if probe.returncode:
        warnings.warn(f"All hosts are on loopback: {probe.stderr.decode()}", stacklevel=1)
        return "127.0.0.1", {host: [] for host in HOSTS}
    hold = "ip link set lo up && echo up && exec sleep infinity"
    holders = {host: spawn("unshare", "-n", "sh", "-c", hold) for host in HOSTS}
    on = {host: ["nsenter", "-n", "-t", str(each.process.pid)] for host, each in holders.items()}

    def ip(host, words):
        holders[host].until("up")
        subprocess.run([*on[host], "ip", *words.split()], check=True)

    ip("server", "address add 10.77.0.1/32 dev lo")
    for n, host in enumerate(HOSTS[1:], 1):
        holders[host].until("up")
        ip("server", f"link add to{n} type veth peer name eth0 netns {holders[host].process.pid}")
        for side, device, end in (("server", f"to{n}", 1), (host, "eth0", 2)):
            ip(side, f"address add 10.77.{n}.{end}/24 dev {device}")
            ip(side, f"link set {device} up")
        ip(host, f"route add 10.77.0.1 via 10.77.{n}.1")
    return "10.77.0.1", on


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, 1))


@pytest.fixture(scope="module")
def fed(spawn, tmp_path_factory, free_port):
    kits, (host, on) = tmp_path_factory.mktemp("fed") / "my kits", wire(spawn)
    ports = free_port(), free_port()
    fed = SimpleNamespace(kits=kits, host=host, ports=ports, on=on, daemons={})

    def deploy(where, *words, **environment):
        return spawn(*on[where], "fedmeta", "deploy", *words, **environment)

    def start(name, **environment):
        fed.daemons[name] = deploy(name, name.split("-")[0], kits / name, **environment)
        return fed.daemons[name]

    def submit(name, *overrides):
        out = f"out={kits / 'server' / 'runs' / name}"
        return deploy("server", "submit", kits / "server", "experiment=smoke", out, *overrides)

    fed.deploy, fed.start, fed.submit = deploy, start, submit
    fed.operate = lambda command, *words: deploy("server", command, kits / "server", *words)
    fed.run = lambda name: RunFolder(kits / "server" / "runs" / name)
    options = ["--port", ports[0], "--control-port", ports[1], "--sample", "glyphs"]
    deploy("outsider", "init", kits, "--host", host, *options).finish()
    for file in kits.glob("*/client.toml"):
        edit(file, "steps = 2000", "steps = 2")
        edit(file, "episodes = 40", "episodes = 2")
    edit(kits / "client-1" / "client.toml", '["accuracy", ', "[")
    edit(kits / "client-2" / "client.toml", '"accuracy", "sanitized_accuracy"]', "]")
    for name in HOSTS[:4]:
        start(name)
    for name in HOSTS[1:4]:
        fed.daemons["server"].until(f"{name} is connected")
    return fed


@pytest.fixture(scope="module")
def simulate(tmp_path_factory):
    def simulate(*overrides):
        same = ["experiment=smoke", "data=glyphs", "attack=none", "federation.clients=3"]
        brief = ["eval.episodes=1", "eval.adapters=[finetune]", "cache=false"]
        out = f"out={tmp_path_factory.mktemp('simulated')}"
        return fedmeta.run([*same, *brief, out, *overrides], quiet=True)

    return simulate


def test_it_ends_with_the_simulations_weights_on_every_client(fed, simulate):
    said, expected = fed.submit("calm").finish(), simulate("defense=bound").weights_sha256
    assert "Round 2 of 2: 3 of 3 clients" in said
    assert expected in said
    records = []
    for name in HOSTS[1:4]:
        kept = max((fed.kits / name / "models").iterdir())
        shared, sanitized = (
            load_checkpoint(kept / f"{kind}.safetensors", Conv4(5)).weights
            for kind in ("global", "sanitized")
        )
        assert Conv4(5).sha256(shared) == expected != Conv4(5).sha256(sanitized)
        records.append(json.loads((kept / "evaluation.json").read_text()))
    assert [row["shared"] for row in fed.run("calm").summary()["clients"]] == [
        {name: records[0][name] for name in ("accuracy", "sanitized_accuracy")},
        {"sanitized_accuracy": records[1]["sanitized_accuracy"]},
        {},
    ]
    assert fed.run("calm").report.read_text().count("not shared") == 3
    assert not list((fed.kits / "server").rglob("*.png"))


@contextmanager
def frozen(daemon):
    """A run needs every client, so it stays where it is."""
    family = psutil.Process(daemon.process.pid).children(recursive=True)
    for each in family:
        with suppress(psutil.NoSuchProcess):
            each.suspend()
    try:
        yield
    finally:
        for each in family:
            with suppress(psutil.NoSuchProcess):
                each.resume()


def test_a_killed_client_and_a_killed_server_cost_no_bit(fed, simulate):
    following = fed.submit("killed", "pretrain.rounds=12")
    following.until("Round 1 of")
    fed.daemons["client-1"].kill()
    fed.start("client-1").until(r"Round \d+: training")
    with frozen(fed.daemons["client-0"]):
        assert "busy with another run" in fed.submit("second").finish(1)
        fed.daemons["server"].kill()
    following.until("The server is away")
    fed.start("server")
    said = following.finish()
    assert "Resuming after round" in said
    assert simulate("pretrain.rounds=12", "defense=bound").weights_sha256 in said
    assert [line["clients"] for line in fed.run("killed").metrics()] == [[0, 1, 2]] * 12


def test_fedprox_ends_with_the_simulations_weights(fed, simulate):
    chosen = ["defense=fedprox", "defense.mu=5"]
    expected = simulate(*chosen).weights_sha256
    assert expected in fed.submit("proximal", *chosen).finish()
    assert expected != simulate("defense=fedprox", "defense.mu=0").weights_sha256


def test_secure_aggregation_gives_the_plain_average(fed, simulate):
    fed.submit("secure", "aggregation=secure", "pretrain.rounds=1").finish()
    secure = load_checkpoint(fed.run("secure").checkpoint("global"), Conv4(5)).weights
    plain = RunFolder(simulate("pretrain.rounds=1").folder).checkpoint("clean")
    np.testing.assert_allclose(secure, load_checkpoint(plain, Conv4(5)).weights, atol=1e-5, rtol=0)


def test_a_private_run_outlasts_its_server_and_is_charged_once_to_the_kits_ledger(fed):
    following = fed.submit(
        "private", "dp=gaussian", "dp.epsilon=6", "reporting=private", "pretrain.rounds=6"
    )
    following.until("Round 1 of")
    fed.daemons["server"].kill()
    following.until("The server is away")
    fed.start("server")
    assert "For publication" in following.finish()
    ledger = Ledger(fed.kits / "server" / "ledger.json")
    assert [entry.epsilon for entry in ledger.entries()] == [6, 1]
    run = fed.run("private")
    assert json.loads((run.public / "statistics.json").read_text())["total"]["epsilon"] == 7
    shared = [row["accuracy"] is not None for row in run.reporting()["clients"]]
    assert shared == [True, False, False]
    assert "Nothing was spent" in fed.submit("again", "dp=gaussian", "dp.epsilon=6").finish(1)
    assert not fed.run("again").path.exists()


def test_a_dead_client_is_left_out_and_rejoins_under_secure_aggregation(fed):
    settings = ["aggregation=secure", "federation.min_replies=2", "timeout.stragglers=10"]
    following = fed.submit("dropout", *settings, "pretrain.rounds=1000")
    following.until("Round 1 of 1000: 3 of 3")
    fed.daemons["client-2"].kill()
    following.until(r"Client 2: no reply(.|\n)*2 of 3 clients")
    fed.start("client-2")
    following.until(r"2 of 3 clients(.|\n)*3 of 3 clients")
    following.process.send_signal(signal.SIGINT)
    assert "deploy resume" in following.finish(130)


def test_clients_give_up_the_round_of_a_stopped_run(fed):
    earlier = {name: len(fed.daemons[name].said) for name in HOSTS[1:4]}
    following = fed.submit("endless", "pretrain.episodes=100000", "pretrain.inner_steps=100")
    for name in earlier:
        fed.daemons[name].until("Round 1: training", after=earlier[name])
    following.process.send_signal(signal.SIGINT)
    following.finish(130)
    for name in earlier:
        fed.daemons[name].until("its round is given up", after=earlier[name])


def test_too_few_replies_leave_a_checkpoint_to_resume_from(fed):
    file = fed.kits / "client-0" / "client.toml"
    limit = "[limits]\nserver-round = [1, 1]"
    edit(file, "[limits]", limit)
    try:
        said = fed.submit("few").finish(1)
        assert "Round 2 had 2 usable replies, and needs 3" in said
        assert "Client 0: it refused: server-round=2 is outside its limits" in said
        assert load_checkpoint(fed.run("few").checkpoint("latest"), Conv4(5)).round_number == 1
    finally:
        edit(file, limit, "[limits]")
    said = fed.deploy("server", "resume", fed.kits / "server", "federation.min_replies=2").finish()
    assert "Resuming after round 1" in said


def test_another_host_can_neither_enrol_nor_submit(fed, spawn, tmp_path):
    closed = [
        "/v1/control/register-node",
        "/v1/control/start-run",
        "/v1/fleet/register-node",
        "/v1/runtime/acquire-task",
        "/v1/fleet/../control/start-run",
        "/v1/fleet/get-run/%2e%2e/%2e%2e/control/start-run",
        "//v1/control/start-run",
        "/docs",
    ]
    unsigned = ["/v1/fleet/pull-messages", "/v1/control/start-run/../../fleet/get-fab"]
    chunk = ["/v1/fleet/push-object", 5 * 2**20 + 1000]  # of a model above 5 MB
    requests = [[path, 0] for path in closed + unsigned] + [chunk]
    line = [sys.executable, "-c", OUTSIDER, fed.host, *fed.ports, fed.kits / "server" / "ca.crt"]
    asked = subprocess.run(
        [*fed.on["outsider"], *map(str, line)],
        input=json.dumps(requests),
        text=True,
        capture_output=True,
    )
    assert not asked.stderr
    answers = json.loads(asked.stdout)
    for path in closed:
        assert answers[path] == [403, "This port serves only enrolled clients.\n"], path
    for path in [*unsigned, chunk[0]]:
        assert answers[path][0] == 401, path  # the SuperLink's answer, so nginx let it through
    assert answers["control port"] != 0 or not fed.on["outsider"]

    (tmp_path / "config.toml").write_text(
        f'[superlink.theirs]\naddress = "{fed.host}:{fed.ports[0]}"\n'
        f"root-certificates = {json.dumps(str(fed.kits / 'server' / 'ca.crt'))}\n"
    )
    key = fed.kits / "server" / "nodes" / "client-0.pub"
    for words in (["supernode", "register", key], ["run", fed.kits / "server" / "app"]):
        said = spawn(*fed.on["outsider"], "flwr", *words, "theirs", FLWR_HOME=tmp_path).finish(1)
        assert re.search("403|enrolled clients|[Pp]ermission", said), said


def listening_ports(fed, host):
    family = psutil.Process(fed.daemons[host].process.pid).children(recursive=True)
    listed = subprocess.run([*fed.on[host], "ss", "-Hltnp"], capture_output=True, text=True).stdout
    ours = [line for line in listed.splitlines() if any(f"pid={p.pid}," in line for p in family)]
    return {int(line.split()[3].rpartition(":")[2]) for line in ours}


def test_no_port_on_loopback_obeys_someone_without_its_secret(fed):
    def statuses(host, url, routes, secret=""):
        line = [*fed.on[host], sys.executable, "-c", NEIGHBOUR, url, secret, *routes]
        return set(subprocess.run(line, capture_output=True, text=True, check=True).stdout.split())

    assert listening_ports(fed, "server") == set(fed.ports)
    url, tasks = f"https://127.0.0.1:{fed.ports[1]}", ["/v1/runtime/acquire-task", "/docs"]
    control = [f"/v1/control/{each}" for each in ("start-run", "list-runs", "register-node")]
    for guess in ("", "0" * 64):
        assert statuses("server", url, [*control, *tasks, "/v1/fleet/register-node"], guess) == {
            "403"
        }
    assert statuses("server", url, ["/v1/fleet/pull-messages"]) == {"401"}
    secret = loopback_files(open_server_kit(fed.kits / "server")).secret()
    assert statuses("server", url, ["/v1/control/list-runs"], secret) == {"200"}

    (port,) = listening_ports(fed, "client-0")
    assert statuses("client-0", f"http://127.0.0.1:{port}", tasks) == {"403"}


def test_a_client_cannot_reply_in_anothers_name(fed):
    def status(offset):
        line = [sys.executable, "-c", REPLY, f"{fed.host}:{fed.ports[0]}", offset]
        options = {"cwd": fed.kits / "client-0", "capture_output": True, "text": True}
        return subprocess.run([*fed.on["client-0"], *line], check=True, **options).stdout.strip()

    assert status("1") == "401"
    assert status("0") != "401"  # its own name passes, though no run awaits the reply


def test_all_that_the_kits_hold_after_their_runs_is_private(fed):
    paths = [fed.kits, *fed.kits.rglob("*")]
    assert {"evaluation.json", "daemons.log", "server.log"} <= {path.name for path in paths}
    assert not [path for path in paths if path.stat().st_mode & 0o077]


def test_a_foreign_bundle_is_never_run(fed, tmp_path):
    app, bundle = (
        shutil.copytree(fed.kits / "server" / "app", tmp_path / "app"),
        fed.kits / "server" / "app.fab",
    )
    entry, mark, pinned = app / "client_entry.py", tmp_path / "ran", bundle.read_bytes()
    entry.write_text(f"open({str(mark)!r}, 'w')\n{entry.read_text()}")
    bundle.write_bytes(build_fab_from_disk(app))
    try:
        said = fed.submit("foreign").finish(1)
    finally:
        bundle.write_bytes(pinned)
    assert re.search("0 of 3 clients can take part.* Client 2: it refused: the app bundle", said)
    assert "Refused a message, and ran nothing" in fed.daemons["client-0"].said
    assert not mark.exists()


@pytest.mark.parametrize(
    ("swapped", "cause"), [("ca.crt", "Wrong CA: "), ("node.key", "the key is unknown there")]
)
def test_a_kit_of_another_federation_is_told_why(fed, tmp_path, swapped, cause):
    fed.deploy("outsider", "init", tmp_path / "other", "--host", fed.host).finish()
    kit, real = tmp_path / "other" / "client-0", fed.kits / "client-0"
    for name in {"ca.crt", "node.key", "client.toml"} - {swapped}:
        shutil.copy(real / name, kit / name)
    for part in ("images/0000", "images/0001", "heldout/0000", "backdoor"):
        shutil.copytree(real / part, kit / part)
    said = fed.deploy("outsider", "client", kit).finish(1)
    assert cause in said
    assert "Traceback" not in said


def test_no_client_has_printed_a_traceback_for_a_restarted_server(fed):
    for name in HOSTS[1:4]:
        assert not re.search("Traceback|401", fed.daemons[name].said), fed.daemons[name].said


def test_watching_cannot_stop_a_run_and_a_killed_app_is_told_as_such(fed):
    following = fed.submit("watched", "pretrain.rounds=1000")
    following.until("Round 1 of")
    watcher = fed.operate("status", "--follow")
    watcher.until("is under way(.|\n)*Round 1 of")
    watcher.process.send_signal(signal.SIGINT)
    watcher.finish(130)
    following.until(r"Round \d+ of", after=len(following.said))
    status = json.loads(fed.operate("status", "--json").finish())
    assert (status["run"]["state"], status["run"]["rounds"]) == ("running", 1000)
    assert status["run"]["round"] > 1
    assert status["budget"]["remaining_epsilon"] == 3
    told = [(row["connected"], row["software"]) for row in status["clients"]]
    assert told == [(True, software())] * 3

    family = psutil.Process(fed.daemons["server"].process.pid).children(recursive=True)
    (app,) = (each for each in family if "flwr-serverapp" in " ".join(each.cmdline()))
    token = app.environ()[TASK_TOKEN]
    assert not any(token in word for each in family for word in each.cmdline())
    app.kill()
    assert "process on the server was killed" in following.finish(1)
    assert "has stopped" in fed.operate("status").finish()


def test_a_certificate_expires_and_is_renewed_under_a_running_server(fed):
    server, kit = fed.daemons["server"], fed.kits / "server"
    authority = pki.read_authority(fed.kits / "ca.key", kit / "ca.crt")
    past = authority.certify(
        pki.read_private_key(kit / "server.key"), [fed.host], -timedelta(hours=1)
    )
    write_atomically(kit / "server.crt", past)
    server.until("certificate expired on(.|\n)*Serving the new certificate")
    fed.daemons["client-2"].kill()
    fed.start("client-2").until("its certificate has expired")
    assert "so no client can join" in fed.operate("status").finish()
    fed.operate("renew", "--ca-key", fed.kits / "ca.key").finish()
    fed.daemons["client-2"].until("Ready")
    assert "3 of 3 clients" in fed.submit("renewed", "pretrain.rounds=1").finish()


def test_a_client_is_added_and_then_revoked_in_the_middle_of_a_run(fed):
    kit = fed.kits / "client-3"
    assert "Client 3 is enrolled" in fed.operate("add", kit).finish()
    shutil.copytree(fed.kits / "client-0" / "images", kit / "images", dirs_exist_ok=True)
    added = fed.deploy("outsider", "client", kit)
    following = fed.submit("revoked", "pretrain.rounds=1000")
    following.until("4 of 4 clients")
    fed.operate("revoke", 3).finish()
    following.until("3 of 3 clients")
    assert "the client is revoked" in added.finish(1)
    following.process.send_signal(signal.SIGINT)
    following.finish(130)
    said = fed.submit("later", "pretrain.rounds=1").finish()
    assert "Client 3: it is revoked" in said
    assert "Waiting for client 3" not in said


def test_cohorts_go_on_without_a_revoked_client_and_each_client_gets_a_certificate(fed):
    """Client 3 is revoked by now. Client 4 is added to cohort 1, and never connects."""
    assert "Client 4 is enrolled" in fed.operate("add", fed.kits / "client-4").finish()
    settings = ["federation.cohorts=3", "pretrain.rounds=4", "timeout.connect=600"]
    following = fed.submit("cohorts", *settings)
    following.until("Waiting for client 4")
    fed.operate("revoke", 4).finish()
    following.finish()
    assert [line["clients"] for line in fed.run("cohorts").metrics()][1:] == [[0, 1, 2]] * 3
    final = load_checkpoint(fed.run("cohorts").checkpoint("global"), Conv4(5)).weights
    (kept,) = fed.kits.glob("client-1/models/*cohorts")
    assert np.array_equal(load_checkpoint(kept / "global.safetensors", Conv4(5)).weights, final)
    assert len(load_checkpoint(kept / "sanitized.safetensors", Conv4(5)).weights) == 3
    record = json.loads((kept / "evaluation.json").read_text())
    assert (record["cohorts"], record["tolerate"]) == (3, 1)
    assert 0 < record["certified_accuracy"] <= record["sanitized_accuracy"]


@pytest.mark.parametrize(("protocol", "status"), [(PROTOCOL, 0), (PROTOCOL - 1, 1)])
def test_another_release_is_admitted_if_it_speaks_the_protocol(fed, tmp_path, protocol, status):
    (tmp_path / "sitecustomize.py").write_text(
        "import fedmeta.version as v\nv.__version__ = '0.0.1'\n"
        f"import fedmeta.federation.messages as m\nm.PROTOCOL = {protocol}\n"
    )
    fed.daemons["client-2"].kill()
    older = fed.start("client-2", PYTHONPATH=tmp_path)
    older.until("Ready")
    said = fed.submit(f"protocol-{protocol}", "pretrain.rounds=1").finish(status)
    for text in (said, older.said):
        assert bool(re.search(r"version mismatch: .* the client fedmeta 0\.0\.1", text)) == status
    assert "fedmeta 0.0.1" in fed.operate("status").finish()


def test_a_client_whose_kit_broke_ends_with_the_reason(fed):
    edit(fed.kits / "client-0" / "client.toml", "role =", "rolle =")
    fed.daemons["server"].kill()
    assert re.search("Error: Cannot use .*rolle", fed.daemons["client-0"].finish(1))
