"""Where the server is, and how to talk to it."""

import ipaddress
import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

DEFAULT_PORT = 50051
DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)


@dataclass(frozen=True)
class Endpoint:
    target: str
    tls: bool
    on_this_host: bool
    root_certificates: bytes | None = field(repr=False)
    api_key: str = field(repr=False)

    @classmethod
    def resolve(
        cls, address: str | None, api_key: str | None, ca_file: str | os.PathLike[str] | None
    ) -> Self:
        """None takes the value from the environment. Beyond this host, only `http://` turns TLS off."""
        address = _setting(address, "SANDKEEPER_ADDRESS") or DEFAULT_ADDRESS
        api_key = _setting(api_key, "SANDKEEPER_API_KEY")
        if not (api_key.isascii() and api_key.isprintable()):
            raise ValueError("the API key has characters that no key has; copy it again")
        scheme, target, on_this_host = _parse(address)
        ca_path = _setting(ca_file, "SANDKEEPER_CA_FILE")
        tls = scheme == "https" or (not scheme and (bool(ca_path) or not on_this_host))
        return cls(target, tls, on_this_host, _certificates(ca_path) if tls and ca_path else None, api_key)


def _setting(given: str | os.PathLike[str] | None, variable: str) -> str:
    return (os.environ.get(variable, "") if given is None else os.fspath(given)).strip()


def _parse(address: str) -> tuple[str, str, bool]:
    if address.startswith("unix:"):
        return "", address, True
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        port = url.port or (443 if url.scheme == "https" else DEFAULT_PORT)
        if url.scheme not in ("", "http", "https") or not url.hostname or url.path.strip("/"):
            raise ValueError
    except ValueError:
        raise ValueError(
            f"{address!r} is not an address; use HOST:PORT, https://HOST:PORT, http://HOST:PORT or unix:PATH"
        ) from None
    host = f"[{url.hostname}]" if ":" in url.hostname else url.hostname
    return url.scheme, f"{host}:{port}", _is_loopback(url.hostname)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _certificates(path: str) -> bytes:
    """Only the certificates, without a byte order mark. gRPC reports a bad file as a failure to connect."""
    found = _CERTIFICATE.findall(Path(path).expanduser().read_text("ascii", "replace"))
    pem = "".join(f"{line.strip()}\n" for certificate in found for line in certificate.splitlines())
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (ssl.SSLError, TypeError, ValueError):
        raise ValueError(f"the CA file {path} holds no PEM certificate, or a damaged one") from None
    return pem.encode()
