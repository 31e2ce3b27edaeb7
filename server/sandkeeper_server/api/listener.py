"""Where the API listens, its TLS, and the rule for listening beyond this machine."""

import ipaddress
import os
import re
import socket
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)
from pydantic import Field, field_validator

from sandkeeper_server.errors import StartupError
from sandkeeper_server.net.hosts import USUAL_PORTS
from sandkeeper_server.units import Bytes, SettingsGroup

_UNIX = "unix:"


class ListenerSettings(SettingsGroup):
    listen: str = "127.0.0.1:50051"
    """HOST:PORT or unix:PATH. Port 0 picks a free one. Beyond loopback it needs TLS and an API key."""
    http_listen: str | None = None
    """Also serve the API over HTTP and JSON here. It is written, and must be protected, as `listen` is."""
    http_allowed_origins: list[str] = Field(default=[])
    """The sites whose pages may call the HTTP port, such as https://app.example.com."""
    http_allowed_hosts: list[str] = Field(default=[])
    """Names, besides localhost, that the HTTP port answers to while there is no API key."""
    http_max_connections: int = Field(default=4096, ge=1)
    """Connections to the HTTP port. Past it, idle ones are closed, and new calls are refused if none is."""
    tls_certificate_file: Path | None = None
    """A PEM certificate chain. With tls_key_file, it turns TLS on."""
    tls_key_file: Path | None = None
    """The PEM private key of the certificate, not encrypted."""
    allow_insecure: bool = False
    """Listen beyond loopback without TLS or API keys. Whoever can connect can then run code."""
    request_window: Bytes = Field(default=Bytes(1 << 20), ge=64 << 10, le=64 << 20)
    """How much of a request or upload may arrive before it is read. Raise it for distant clients."""

    @field_validator("listen", "http_listen")
    @classmethod
    def _is_an_address(cls, address: str | None) -> str | None:
        if address is None:
            return None
        host, _, port = address.rpartition(":")
        if not (address.startswith(_UNIX) or (host and port.isdecimal() and int(port) < 65536)):
            raise ValueError("expected HOST:PORT, such as 127.0.0.1:50051 or [::1]:50051, or unix:PATH")
        return address

    @field_validator("http_allowed_origins")
    @classmethod
    def _as_browsers_write_them(cls, origins: list[str]) -> list[str]:
        written = []
        for url in (urlsplit(origin.lower().removesuffix("/")) for origin in origins):
            is_plain = url.netloc.isascii() and not {*"*@"} & {*url.netloc}
            if not (url.scheme and url.hostname and is_plain) or url.path or url.query or url.fragment:
                raise ValueError("expected a scheme and one host, such as https://app.example.com:8443")
            is_default = url.port == USUAL_PORTS.get(url.scheme, 0)
            written.append(f"{url.scheme}://{url.netloc.rpartition(':')[0] if is_default else url.netloc}")
        return written

    @field_validator("http_allowed_hosts")
    @classmethod
    def _are_names(cls, hosts: list[str]) -> list[str]:
        if not all(re.fullmatch(r"[\w.-]+", host, re.ASCII) for host in hosts):
            raise ValueError("expected a name with no scheme, port or wildcard, such as sandkeeper.internal")
        return [host.lower().removesuffix(".") for host in hosts]


class Tls(NamedTuple):
    """Its PEM is written afresh: gRPC cannot read a file with a byte order mark."""

    key: PrivateKeyTypes
    chain: bytes
    hosts: list[str]
    """The names and addresses that the certificate is for."""

    @property
    def key_pem(self) -> bytes:
        return self.key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


class Listener:
    """An address that the server may listen on. Raises `StartupError` for any other."""

    def __init__(self, address: str, settings: ListenerSettings, tls: Tls | None, *, has_keys: bool) -> None:
        self.address = address
        self.has_keys = has_keys
        self.request_window = int(settings.request_window)
        self.tls = tls
        self.socket_path = address.removeprefix(_UNIX).removeprefix("//") if address.startswith(_UNIX) else ""
        self.host = address.rpartition(":")[0]
        if self.socket_path:
            _require_unused(self.socket_path)
        elif not (settings.allow_insecure or _is_loopback(self.host)):
            _require_protection(address, has_keys=has_keys, has_tls=self.tls is not None)

    def bound(self, port: int) -> None:
        """The transport calls this once it has the socket, with the port that it got."""
        if self.socket_path:
            os.chmod(self.socket_path, 0o660 if self.has_keys else 0o600)
        else:
            self.address = f"{self.host}:{port}"


class Listeners(NamedTuple):
    grpc: Listener
    http: Listener | None

    @classmethod
    def of(cls, settings: ListenerSettings, *, has_keys: bool) -> "Listeners":
        tls = _read_tls(settings.tls_certificate_file, settings.tls_key_file)
        at = partial(Listener, settings=settings, tls=tls, has_keys=has_keys)
        http = at(settings.http_listen) if settings.http_listen else None
        return cls(at(settings.listen), http)


def _require_unused(path: str) -> None:
    """gRPC would replace the socket of a server that is running."""
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            probe.connect(path)
        except OSError:
            return
    raise StartupError(f"cannot listen on {path}: another server is there; pick another path")


def _is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host.strip("[]"), None)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot resolve {host!r}, to listen there: {error}") from None
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def _require_protection(address: str, *, has_keys: bool, has_tls: bool) -> None:
    steps = []
    if not has_keys:
        steps.append("  make an API key:  sandkeeper-server keys create --name NAME")
    if not has_tls:
        steps.append(
            "  turn TLS on:      sandkeeper-server certificate HOST  (or use a certificate of your own),\n"
            "                    then pass --tls-certificate-file and --tls-key-file"
        )
    if steps:
        raise StartupError(
            "\n".join(
                [
                    f"{address} is open to other machines, so it needs API keys and TLS.",
                    *steps,
                    "If something else already protects this address, pass --allow-insecure.",
                ]
            )
        )


def _read_tls(certificate_file: Path | None, key_file: Path | None) -> Tls | None:
    """gRPC would report a bad file only as a failure to bind."""
    if certificate_file is None and key_file is None:
        return None
    if certificate_file is None or key_file is None:
        raise StartupError("set both tls_certificate_file and tls_key_file, or neither")
    bad_pair = f"{certificate_file} and {key_file} are not a PEM certificate and its unencrypted key"
    try:
        problem = f"{certificate_file} has no certificate, or a damaged one"
        chain = x509.load_pem_x509_certificates(certificate_file.read_text(errors="replace").encode())
        public_key, extensions = chain[0].public_key(), [extension.value for extension in chain[0].extensions]
        problem = f"{key_file} has no private key, or a damaged or encrypted one"
        key = load_pem_private_key(key_file.read_text(errors="replace").encode(), password=None)
    except OSError as error:
        raise StartupError(f"cannot read the TLS file {error.filename}: {error.strerror}") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise StartupError(f"{bad_pair}: {problem}") from None
    if key.public_key() != public_key:
        raise StartupError(f"{bad_pair}: the key belongs to another certificate")
    names = [name for value in extensions if isinstance(value, x509.SubjectAlternativeName) for name in value]
    return Tls(
        key,
        b"".join(certificate.public_bytes(Encoding.PEM) for certificate in chain),
        [str(name.value) for name in names if isinstance(name, x509.DNSName | x509.IPAddress)],
    )
