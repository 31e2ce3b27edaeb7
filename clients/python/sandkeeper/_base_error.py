"""The base of `errors`. It is apart so that `results`, which `errors` imports, can raise one too."""

import re
from collections.abc import Mapping
from typing import ClassVar

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class SandkeeperError(Exception):
    """Base of everything that the client raises for a failed call."""

    reason: str = ""
    """The stable name of the failure; empty when it did not come from the server."""
    by_reason: ClassVar[dict[str, type["SandkeeperError"]]] = {}

    def __init_subclass__(cls, reason: str = "") -> None:
        if reason:
            cls.reason = reason
            cls.by_reason[reason] = cls

    def __init__(
        self, message: str, *, metadata: Mapping[str, str] | None = None, retry_after: float | None = None
    ) -> None:
        # A message may quote a sandbox, and an exception that nobody catches is printed on a terminal.
        super().__init__(_CONTROL.sub(lambda found: ascii(found[0])[1:-1], message))
        self.message = message
        """As it came, while `str` of the error has control characters escaped."""
        self.metadata = dict(metadata or {})
        self.retry_after = retry_after
        """Seconds after which the call may succeed, where the server knows."""
