"""`fedmeta deploy client`: check the kit and the server, then keep a SuperNode running."""

import ssl
import time
from typing import NoReturn

import httpx

from fedmeta.attacks.base import ATTACKS
from fedmeta.core.errors import ConfigError, RunError, printable
from fedmeta.core.files import write_atomically
from fedmeta.core.progress import Progress
from fedmeta.deployment import pki
from fedmeta.deployment.holdings import load_holdings
from fedmeta.deployment.kits import ClientKit, open_client_kit
from fedmeta.deployment.local_evaluation import defence_of
from fedmeta.deployment.processes import CANNOT_START, bypass_proxies_for_loopback, child, python
from fedmeta.federation.flower_internals.supernode import knock

_RETRY_SECONDS = 2
# OpenSSL's codes for why a certificate was not accepted.
_WRONG_NAME, _NOT_YET_VALID, _EXPIRED = (62, 64), 9, 10


def take_part(kit: ClientKit, log: Progress) -> NoReturn:
    bypass_proxies_for_loopback()
    with kit.held("client", f"A client is already running from {kit.folder}."):
        while True:
            kit = open_client_kit(kit.folder)  # its operator may have changed it
            pki.read_node_key(kit.folder / "node.key")
            for kind in ("model", "algorithm", "defense", "attack", "adapter"):
                if plugin := kit.plugin(kind):
                    log.note(f"Its own {kind} is {plugin.target}.")
            refuse_an_idle_attack(kit)
            defence_of(kit)  # a mistake in its code must not wait for the run's end
            log.note("Reading the images.")
            data = load_holdings(kit, log).data
            log.note(
                f"Client {kit.settings.index}, {kit.settings.role}: {data.examples:,} images of "
                f"{len(data.training):,} classes, and {sum(map(len, data.heldout)):,} held out."
            )
            _await_server(kit, log)
            log.note(f"The server at {kit.settings.address} knows this client. Loading the engine.")
            with child(python("fedmeta.deployment.node"), kit=kit.folder) as node:
                status = node.wait()
            if status == CANNOT_START:
                raise RunError("The SuperNode cannot start, for the reason above.")
            log.note(
                f"The SuperNode {'failed' if status else 'lost its connection'}. Starting over."
            )
            time.sleep(_RETRY_SECONDS)


def refuse_an_idle_attack(kit: ClientKit) -> None:
    """An attacker whose defaults attack nothing would make any defence look sound."""
    attack = kit.settings.attack
    is_built_in_attacker = kit.settings.role == "attacker" and not attack._target_
    if is_built_in_attacker and (
        why := ATTACKS.build(attack.as_config()).why_idle(attack.clients, attack.attackers)
    ):
        raise ConfigError(f"In {kit.folder / 'client.toml'}: {why}")


def _await_server(kit: ClientKit, log: Progress) -> None:
    """Wait while the server is away. What waiting cannot mend is an error."""
    trust, key = pki.trusting(kit.folder / "ca.crt"), pki.read_node_key(kit.folder / "node.key")
    address, memory, told = kit.settings.address, kit.state / "node-id", None
    former = memory.read_text() if memory.exists() else ""
    while True:
        try:
            node = knock(address, trust, key, int(former) if former.isdecimal() else None)
            break
        except httpx.HTTPError as error:
            if cause := _lasting_cause(error, kit):
                raise RunError(cause) from error
            why = printable(error).split(" for url")[0]
            if (refusal := _refusal_of_certificate(error)) and refusal.verify_code == _EXPIRED:
                why = "its certificate has expired, and its operator must `fedmeta deploy renew` it"
            if why != told:
                told = why
                log.note(f"Waiting for the server at {address}: {told}.")
        time.sleep(_RETRY_SECONDS)
    if node is None:
        raise RunError(
            f"The server at {address} refuses this client's key. Either the client is revoked, or "
            "the key is unknown there (its operator must have "
            f"nodes/client-{kit.settings.index}.pub for this node.key, and restart), or a copy of "
            "this kit was connected within the last minute."
        )
    write_atomically(memory, str(node))


def _refusal_of_certificate(error: BaseException | None) -> ssl.SSLCertVerificationError | None:
    if error is None or isinstance(error, ssl.SSLCertVerificationError):
        return error
    return _refusal_of_certificate(error.__cause__ or error.__context__)


def _lasting_cause(error: BaseException, kit: ClientKit) -> str | None:
    server = f"The server at {kit.settings.address}"
    if isinstance(error, httpx.HTTPStatusError):
        if (status := error.response.status_code) == httpx.codes.UNAUTHORIZED:
            return f"{server} rejects this client's signature. Their clocks must agree to 5 s."
        return f"{server} is not a fedmeta server: it answers {status}." if status < 500 else None
    if not (refusal := _refusal_of_certificate(error)) or refusal.verify_code == _EXPIRED:
        return None
    if refusal.verify_code in _WRONG_NAME:
        return (
            f"{server} has a certificate for another host name. In client.toml, set host to the "
            "name that `fedmeta deploy init` was given."
        )
    if refusal.verify_code == _NOT_YET_VALID:
        return f"{server} has a certificate that is not valid yet. Check this machine's clock."
    return (
        f"Wrong CA: {kit.folder / 'ca.crt'} did not sign the certificate of the server at "
        f"{kit.settings.address} ({refusal.verify_message}). The kit is from another `fedmeta "
        "deploy init`, or it needs the server kit's newer ca.crt, or something else answers there."
    )
