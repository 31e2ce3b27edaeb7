"""Addresses for downloads. A browser saves a large file only by going to it, which cannot carry the token."""

import secrets
import time
from dataclasses import dataclass

from sandkeeper import AsyncSandbox, FileInfo

_VALID_SECONDS = 30


@dataclass(frozen=True)
class Ticket:
    box: AsyncSandbox
    file: FileInfo
    expiry: float


class Tickets:
    """Each is for one file, and works once."""

    def __init__(self) -> None:
        self._issued: dict[str, Ticket] = {}

    def issue(self, box: AsyncSandbox, file: FileInfo) -> str:
        now, secret = time.monotonic(), secrets.token_urlsafe(32)
        self._issued = {key: ticket for key, ticket in self._issued.items() if ticket.expiry > now}
        self._issued[secret] = Ticket(box, file, now + _VALID_SECONDS)
        return secret

    def redeem(self, secret: str) -> Ticket | None:
        ticket = self._issued.pop(secret, None)
        return ticket if ticket and ticket.expiry > time.monotonic() else None
