"""`deploy status`, `add`, `revoke` and `renew`, on the kits of a server that is stopped."""

import json
import shutil
import stat
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store, VerificationError

from fedmeta.core.progress import Progress
from fedmeta.deployment import kits, pki
from fedmeta.deployment.init import write_kits

HOST = "fl.example.org"


@pytest.fixture
def fed(tmp_path, free_port):
    settings = kits.ServerSettings(kits.FORMAT, 2, "0.0.0.0", free_port(), free_port())
    write_kits(tmp_path / "fed", settings, HOST, None, Progress())
    return tmp_path / "fed"


@pytest.fixture
def operate(fed, cli):
    def operate(command, *words, status=0):
        done = cli("deploy", command, fed / "server", *words)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    return operate


def accepts(client, server, host=HOST):
    trusted = Store(x509.load_pem_x509_certificates((client / "ca.crt").read_bytes()))
    verifier = PolicyBuilder().store(trusted).build_server_verifier(x509.DNSName(host))
    try:
        verifier.verify(x509.load_pem_x509_certificate((server / "server.crt").read_bytes()), [])
    except VerificationError:
        return False
    return True


def test_the_status_of_a_new_federation(operate):
    status = json.loads(operate("status", "--json"))
    assert (status["server"]["running"], status["run"], status["budget"]) == (False, None, None)
    assert [(row["enrolled"], row["connected"]) for row in status["clients"]] == [(True, False)] * 2
    left = datetime.fromisoformat(status["certificate"]["expires"]) - datetime.now(UTC)
    assert timedelta(days=3649) < left <= timedelta(days=3650)
    assert "is not running" in operate("status")
    assert "Nothing has been submitted" in operate("status", "--follow", status=1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_an_added_client_gets_the_next_number_and_a_kit_like_the_others(fed, operate, encoding):
    file = fed / "server" / "server.toml"
    file.write_text(file.read_text() + "# The operator's note.\n", encoding, newline="\r\n")
    operate("revoke", "1")
    operate("add", fed / "new")
    ours, theirs = (kits.open_client_kit(fed / name).settings for name in ("new", "client-0"))
    assert (ours.index, ours.address, ours.bundle_sha256) == (
        2,
        theirs.address,
        theirs.bundle_sha256,
    )
    enrolled = pki.read_public_key(fed / "server" / "nodes" / "client-2.pub")
    assert pki.read_node_key(fed / "new" / "node.key").public_key() == enrolled
    assert accepts(fed / "new", fed / "server")
    assert "The operator's note." in file.read_text()
    clients = json.loads(operate("status", "--json"))["clients"]
    assert [row["enrolled"] for row in clients] == [True, False, True]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["add", "FED/client-0"], "never overwritten"),
        (["revoke", "2"], "They are 0 to 1"),
        (["revoke", "../server"], "There is no client"),
        (["renew", "--ca-key", "FED/nowhere"], "add --new-ca"),
        (["renew", "--ca-key", "FED/server/server.key"], "is not the key of"),
        (["renew", "--ca-key", "FED/server/ca.crt"], "not an ECDSA private key"),
        (["renew", "--ca-key", "FED/ca.key", "--new-ca"], "never overwritten"),
        (["renew", "--ca-key", "FED/ca.key", "--host", "a:1"], "no scheme or port"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(fed, operate, content_of, words, cause):
    words = [each.replace("FED", str(fed)) for each in words]
    before = content_of(fed)
    assert cause in operate(*words, status=1)
    shutil.rmtree(fed / "server" / "state", ignore_errors=True)
    assert content_of(fed) == before


def test_clients_keep_their_kits_through_a_renewal_and_an_early_end_is_warned_of(fed, operate):
    operate("renew", "--ca-key", fed / "ca.key", "--days", 80, "--host", "new.example.org")
    for host in (HOST, "new.example.org"):
        assert accepts(fed / "client-0", fed / "server", host)
    assert f"expires on {datetime.now(UTC) + timedelta(80):%Y-%m}" in operate("status")
    operate("renew", "--ca-key", fed / "ca.key")
    assert json.loads(operate("status", "--json"))["certificate"]["warning"] is None
    operate("add", fed / "new")
    assert kits.open_client_kit(fed / "new").settings.host == "new.example.org"


def test_a_federation_without_its_cas_key_moves_to_a_new_one_with_no_gap(fed, operate):
    (fed / "ca.key").unlink()
    operate("renew", "--ca-key", fed / "next.key", "--new-ca")
    assert stat.S_IMODE((fed / "next.key").stat().st_mode) == 0o600
    shutil.copy(fed / "server" / "ca.crt", fed / "client-0")
    clients = fed / "client-0", fed / "client-1"
    assert [accepts(each, fed / "server") for each in clients] == [True, True]
    operate("renew", "--ca-key", fed / "next.key")
    assert [accepts(each, fed / "server") for each in clients] == [True, False]
