"""The ways in which a request to a registry fails."""


class NotFound(Exception):
    """The registry lacks the image, or does not show it to us. Registries do not tell the two apart."""


class Unavailable(Exception):
    """A failure that may pass."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Forbidden(Exception):
    """The server's settings do not allow the request."""
