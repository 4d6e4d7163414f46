"""Certificates and node keys."""

import ipaddress
import os
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedmeta.errors import ConfigError

_VALID = timedelta(days=3650)
_CLOCK_SKEW = timedelta(days=1)


@dataclass(frozen=True)
class Certificates:
    ca: bytes
    server: bytes
    server_key: bytes


def make_certificates(host: str) -> Certificates:
    """The CA signs this one certificate. Its key is then dropped, so nobody can steal it."""
    ca_key, key, now = _new_key(), _new_key(), datetime.now(UTC)
    # Names of their own, so that another federation's CA is an unknown one and not a broken one.
    ca_name, name = (
        x509.Name(
            [x509.NameAttribute(NameOID.COMMON_NAME, f"fedmeta {role} {os.urandom(4).hex()}")]
        )
        for role in ("CA", "server")
    )

    def certificate(
        subject: x509.Name, owner: ec.EllipticCurvePrivateKey
    ) -> x509.CertificateBuilder:
        is_ca, public = owner is ca_key, owner.public_key()
        usage = x509.KeyUsage(not is_ca, False, False, False, False, is_ca, is_ca, False, False)
        signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key())
        return (
            x509.CertificateBuilder(ca_name, subject, public, x509.random_serial_number())
            .not_valid_before(now - _CLOCK_SKEW)
            .not_valid_after(now + _VALID)
            .add_extension(x509.BasicConstraints(is_ca, 0 if is_ca else None), critical=True)
            .add_extension(usage, critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
            .add_extension(signer, critical=False)
        )

    # The server's own processes reach the SuperLink over loopback.
    names = [_general_name(each) for each in dict.fromkeys([host, "localhost", "127.0.0.1"])]
    server = (
        certificate(name, key)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    )
    signed = [
        each.sign(ca_key, hashes.SHA384()).public_bytes(Encoding.PEM)
        for each in (certificate(ca_name, ca_key), server)
    ]
    return Certificates(signed[0], signed[1], _private_bytes(key, PrivateFormat.PKCS8))


def make_node_key() -> tuple[bytes, bytes]:
    """Return a private and a public key, as `ssh-keygen -t ecdsa -b 384` writes them."""
    key = _new_key()
    public = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
    return _private_bytes(key, PrivateFormat.OpenSSH), public + b"\n"


def write_private(path: Path, content: bytes) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(content)


def require_private(path: Path) -> None:
    if path.stat().st_mode & 0o077:
        raise ConfigError(f"Other users can read the key {path}. Give it mode 600, with chmod.")


def read_node_key(path: Path) -> ec.EllipticCurvePrivateKey:
    require_private(path)
    try:
        key = serialization.load_ssh_private_key(path.read_bytes(), None)
    except (TypeError, UnsupportedAlgorithm, ValueError):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ConfigError(f"{path} is not an OpenSSH ECDSA private key without a passphrase.")
    return key


def read_public_key(path: Path) -> ec.EllipticCurvePublicKey:
    try:
        key = serialization.load_ssh_public_key(path.read_bytes().strip())
    except (UnsupportedAlgorithm, ValueError):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ConfigError(f"{path} is not an OpenSSH ECDSA public key.")
    return key


def trusting(ca: Path) -> ssl.SSLContext:
    """Return a context that trusts this CA and no other."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(cadata=ca.read_text("ascii"))
    except (ssl.SSLError, ValueError) as error:
        raise ConfigError(f"{ca} is not a PEM certificate. Copy it from the kit again.") from error
    return context


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def _private_bytes(key: ec.EllipticCurvePrivateKey, form: PrivateFormat) -> bytes:
    return key.private_bytes(Encoding.PEM, form, serialization.NoEncryption())


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
