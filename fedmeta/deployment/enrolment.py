"""Who may join: the keys in a server kit's `nodes`. `fedmeta deploy add` and `revoke`."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey

from fedmeta.core.errors import ConfigError, RunError
from fedmeta.core.files import write_atomically
from fedmeta.core.progress import Progress
from fedmeta.deployment import pki
from fedmeta.deployment.init import require_empty, write_client_kit
from fedmeta.deployment.kits import (
    ServerKit,
    key_file,
    open_server_kit,
    revoked_in,
    server_problems,
    text_of,
)
from fedmeta.deployment.link import Link, open_link

_CLIENTS = re.compile(r"^(\s*clients\s*=\s*)[0-9_]+", re.M)


def node_keys(kit: ServerKit, log: Progress) -> dict[str, EllipticCurvePublicKey]:
    names = [f"client-{index}" for index in range(kit.settings.clients)]
    keys: dict[str, EllipticCurvePublicKey] = {}
    for file in sorted((kit.folder / "nodes").glob("[!.]*.pub")):
        if file.stem not in names:
            log.warn(f"{file} is not enrolled: server.toml has {names[0]} to {names[-1]}.")
        elif (key := pki.read_public_key(file)) in keys.values():
            raise ConfigError(f"{file} is another client's key too. Each needs its own.")
        else:
            keys[file.stem] = key
    return keys


def add_client(server: Path, folder: Path, progress: Progress) -> int:
    """Write a new client's kit into `folder`, enrol it, and return its number."""
    require_empty(folder)
    with open_link(open_server_kit(server)) as link, link.starting():
        kit = open_server_kit(server)  # again, now that no other command can change it
        index, file = kit.settings.clients, kit.folder / "server.toml"
        kit = replace(kit, settings=replace(kit.settings, clients=index + 1))
        if problems := list(server_problems(kit.settings)):
            raise ConfigError(f"The federation cannot grow: {problems[0]}")
        if key_file(kit.folder, index).exists():
            raise ConfigError(
                f"{key_file(kit.folder, index)} is there already. Raise `clients` in {file} to "
                "enrol it, or move it away."
            )
        text, found = _CLIENTS.subn(rf"\g<1>{index + 1}", text_of(file), count=1)
        if not found:
            raise ConfigError(f"{file} must have a line `clients = {index}`.")
        public = write_client_kit(folder, kit, index)
        # In this order, a kill between the two leaves only a client that counts as revoked.
        write_atomically(file, text)
        write_atomically(key_file(kit.folder, index), public)
        _tell_server(link, kit, progress)
    return index


def revoke_client(server: Path, name: str, progress: Progress) -> int:
    """Shut a client out, and return its number. Its key's file is kept under another name."""
    with open_link(open_server_kit(server)) as link, link.starting():
        kit, number = open_server_kit(server), re.fullmatch("(?:client-)?([0-9]{1,9})", name)
        if not number or (index := int(number[1])) >= kit.settings.clients:
            last = kit.settings.clients - 1
            raise ConfigError(f"There is no client {name!r}. They are 0 to {last}.")
        if index not in revoked_in(kit.folder, kit.settings.clients):
            file = key_file(kit.folder, index)
            file.replace(file.with_suffix(".revoked"))
        _tell_server(link, kit, progress)
    return index


def _tell_server(link: Link, kit: ServerKit, progress: Progress) -> None:
    try:
        with suppress(httpx.ConnectError):  # it is stopped, and reads the keys when it starts
            link.control.enrol_only(node_keys(kit, progress))
    except httpx.HTTPError as error:
        raise RunError(
            f"The kit is changed, but the running server has not taken the change ({error}). "
            "Restart it."
        ) from error
