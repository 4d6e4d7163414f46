"""Certificates and node keys."""

import ipaddress
import os
import ssl
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedmeta.core.errors import ConfigError

SERVER_LIFE = timedelta(days=3650)
CA_LIFE = 5 * SERVER_LIFE
_CLOCK_SKEW = timedelta(days=1)
_BAD_KEY = (TypeError, UnsupportedAlgorithm, ValueError)


@dataclass(frozen=True)
class Authority:
    """A federation's CA. It signs only the server's certificates."""

    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @classmethod
    def new(cls) -> Self:
        key, name = new_key(), _name("CA")
        unsigned = _certificate(name, key, name, key, datetime.now(UTC) + CA_LIFE)
        return cls(key, unsigned.sign(key, hashes.SHA384()))

    @property
    def pem(self) -> bytes:
        return self.certificate.public_bytes(Encoding.PEM)

    def certify(
        self, key: ec.EllipticCurvePrivateKey, hosts: Sequence[str], life: timedelta = SERVER_LIFE
    ) -> bytes:
        """Return a server's certificate. New clients' kits name the first of `hosts`."""
        end = min(datetime.now(UTC) + life, self.certificate.not_valid_after_utc)
        names = [_general_name(each) for each in dict.fromkeys([*hosts, "localhost", "127.0.0.1"])]
        return (
            _certificate(_name("server"), key, self.certificate.subject, self.key, end)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .sign(self.key, hashes.SHA384())
            .public_bytes(Encoding.PEM)
        )


def read_authority(key_file: Path, ca_file: Path) -> Authority:
    key = read_private_key(key_file)
    for certificate in _read_certificates(ca_file):
        if certificate.public_key() == key.public_key():
            return Authority(key, certificate)
    raise ConfigError(f"{key_file} is not the key of {ca_file}. It is another federation's.")


def read_chain(server_file: Path, ca_file: Path) -> tuple[x509.Certificate, x509.Certificate]:
    """Return the server's certificate, and that of the CA which signed it."""
    server = _read_certificates(server_file)[0]
    for ca in _read_certificates(ca_file):
        with suppress(InvalidSignature, TypeError, ValueError):
            server.verify_directly_issued_by(ca)
            return server, ca
    raise ConfigError(f"No CA in {ca_file} has signed {server_file}.")


def hosts_of(server_file: Path) -> list[str]:
    extensions = _read_certificates(server_file)[0].extensions
    return [
        str(each.value)
        for each in extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    ]


def read_private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    with suppress(*_BAD_KEY):
        key = serialization.load_pem_private_key(path.read_bytes(), None)
        if isinstance(key, ec.EllipticCurvePrivateKey):
            return key
    raise ConfigError(f"{path} is not an ECDSA private key in PEM, without a passphrase.")


def private_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return _private_bytes(key, PrivateFormat.PKCS8)


def make_node_key() -> tuple[bytes, bytes]:
    """Return a private and a public key, as `ssh-keygen -t ecdsa -b 384` writes them."""
    key = new_key()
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
    with suppress(*_BAD_KEY):
        key = serialization.load_ssh_private_key(path.read_bytes(), None)
        if isinstance(key, ec.EllipticCurvePrivateKey):
            return key
    raise ConfigError(f"{path} is not an OpenSSH ECDSA private key without a passphrase.")


def read_public_key(path: Path) -> ec.EllipticCurvePublicKey:
    with suppress(*_BAD_KEY):
        key = serialization.load_ssh_public_key(path.read_bytes().strip())
        if isinstance(key, ec.EllipticCurvePublicKey):
            return key
    raise ConfigError(f"{path} is not an OpenSSH ECDSA public key.")


def trusting(ca: Path) -> ssl.SSLContext:
    """Return a context that trusts the CAs in this file and no other."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for certificate in _read_certificates(ca):
        context.load_verify_locations(cadata=certificate.public_bytes(Encoding.DER))
    return context


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def _read_certificates(path: Path) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(path.read_bytes())
    except ValueError as error:
        raise ConfigError(
            f"{path} is not a PEM certificate. Copy it from the kit again."
        ) from error


def _name(role: str) -> x509.Name:
    """A name of its own, so that another federation's CA is an unknown one and not a broken one."""
    return x509.Name(
        [x509.NameAttribute(NameOID.COMMON_NAME, f"fedmeta {role} {os.urandom(4).hex()}")]
    )


def _certificate(
    subject: x509.Name,
    owner: ec.EllipticCurvePrivateKey,
    issuer: x509.Name,
    signer: ec.EllipticCurvePrivateKey,
    end: datetime,
) -> x509.CertificateBuilder:
    is_ca, public = owner is signer, owner.public_key()
    usage = x509.KeyUsage(not is_ca, False, False, False, False, is_ca, is_ca, False, False)
    signed_by = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    return (
        x509.CertificateBuilder(issuer, subject, public, x509.random_serial_number())
        .not_valid_before(datetime.now(UTC) - _CLOCK_SKEW)
        .not_valid_after(end)
        .add_extension(x509.BasicConstraints(is_ca, 0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
        .add_extension(signed_by, critical=False)
    )


def _private_bytes(key: ec.EllipticCurvePrivateKey, form: PrivateFormat) -> bytes:
    return key.private_bytes(Encoding.PEM, form, serialization.NoEncryption())


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
