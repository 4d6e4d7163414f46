"""The life of the server's certificate: warnings of its end, and `fedmeta deploy renew`."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

from fedmeta.core.errors import ConfigError
from fedmeta.core.files import write_atomically
from fedmeta.deployment import pki
from fedmeta.deployment.kits import ServerKit, host_problems

_WARNING = timedelta(days=90)
_RENEW = "Renew it with `fedmeta deploy renew KIT --ca-key FILE`."


def expiry_of(kit: ServerKit) -> datetime:
    """Return when clients stop accepting the server. Raises `ConfigError` if they never would."""
    server, ca = pki.read_chain(kit.folder / "server.crt", kit.folder / "ca.crt")
    return min(server.not_valid_after_utc, ca.not_valid_after_utc)


def expiry_warning(kit: ServerKit) -> str | None:
    end = expiry_of(kit)
    if (left := end - datetime.now(UTC)) > _WARNING:
        return None
    if left > timedelta():
        return f"The server's certificate expires on {end:%Y-%m-%d}. {_RENEW}"
    return f"The server's certificate expired on {end:%Y-%m-%d}, so no client can join. {_RENEW}"


def renew(kit: ServerKit, ca_key: Path, days: int, host: str | None) -> datetime:
    """Replace the server's certificate, and return its end. A running server takes it up."""
    if problems := list(host_problems(host)) if host else []:
        raise ConfigError(problems[0])
    if not ca_key.is_file():
        raise ConfigError(
            f"There is no CA key at {ca_key}. `fedmeta deploy init` wrote it beside the kits, as "
            "ca.key. If it is lost, or the kit is older than that, add --new-ca to make one there."
        )
    file = kit.folder / "server.crt"
    hosts = [*([host] if host else []), *pki.hosts_of(file)]
    authority = pki.read_authority(ca_key, kit.folder / "ca.crt")
    key = pki.read_private_key(kit.folder / "server.key")
    write_atomically(file, authority.certify(key, hosts, timedelta(days)))
    return expiry_of(kit)


def add_authority(kit: ServerKit, ca_key: Path) -> None:
    """Make a CA, and add it to the kit's `ca.crt`. Nothing changes for clients until `renew`."""
    if ca_key.exists():
        raise ConfigError(f"{ca_key} exists, and keys are never overwritten. Leave out --new-ca.")
    authority, file = pki.Authority.new(), kit.folder / "ca.crt"
    known = file.read_bytes().strip()
    pki.write_private(ca_key, pki.private_pem(authority.key))
    write_atomically(file, known + b"\n" + authority.pem)
