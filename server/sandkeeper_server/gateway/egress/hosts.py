"""Which host names a sandbox's network lets it ask for. `net/addresses.py` checks where they lead."""

import re
from contextlib import suppress
from ipaddress import ip_address

from sandkeeper_server.spec import Network, NetworkMode

_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
_MAX_NAME_LENGTH = 253


def canonical_host(text: str) -> str:
    """The one spelling of a name or an address: lower case, punycode, no final dot, no brackets.

    Raises ValueError for anything else, so the result is safe in a log line or a header.
    """
    if len(text) <= _MAX_NAME_LENGTH + 1 and "%" not in text:
        with suppress(ValueError):
            return str(ip_address(text[1:-1] if text.startswith("[") and text.endswith("]") else text))
        with suppress(UnicodeError):
            name = text.encode("idna").decode().lower().removesuffix(".")
            if _NAME.fullmatch(name):
                return name
    raise ValueError("expected a host such as pypi.org or *.github.com, with no scheme, port or path")


def host_pattern(text: str) -> str:
    """An entry of `allowed_hosts`, in canonical form. Raises ValueError."""
    text = text.strip()
    if text == "*":
        raise ValueError("to allow every host, use the mode PUBLIC")
    return "*." + canonical_host(text[2:]) if text.startswith("*.") else canonical_host(text)


def allows(network: Network, host: str) -> bool:
    """`host` is canonical, as are the network's patterns. A wildcard matches names, never addresses."""
    if network.mode is not NetworkMode.ALLOWLIST:
        return network.mode is NetworkMode.PUBLIC
    is_name = not host.rpartition(".")[2].isdigit()
    return any(
        host == pattern or (is_name and pattern.startswith("*.") and host.endswith(pattern[1:]))
        for pattern in network.allowed_hosts
    )
