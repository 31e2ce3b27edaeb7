"""The Modal provider's settings. Credentials and the environment are Modal's own settings, not these."""

import sys
from typing import Annotated

from pydantic import AfterValidator, Field, StringConstraints

from sandkeeper_server.providers.images.references import is_reference
from sandkeeper_server.units import PositiveSeconds, SettingsGroup


def _reference(text: str) -> str:
    if not is_reference(text):
        raise ValueError("expected a lower-case image reference, such as python:3.13-slim")
    return text


_Image = Annotated[str, StringConstraints(strip_whitespace=True), AfterValidator(_reference)]
_RegistrySecret = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[^=\s]+=[^=\s]+$")]


class ModalSettings(SettingsGroup):
    modal_app: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9._-]{1,64}$")] = "sandkeeper"
    """The Modal app that holds the sandboxes. It is created if it is missing."""
    modal_default_image: _Image = "python:3.13-slim"
    """The image of a Modal sandbox whose spec names none."""
    modal_runtime_image: _Image = f"python:3.{sys.version_info.minor}-slim-bookworm"
    """The Debian-based Python image whose interpreter runs the guest on Modal. Set it to use a mirror."""
    modal_registry_secrets: tuple[_RegistrySecret, ...] = ()
    """Logins for private registries, as HOST=SECRET, where SECRET names a Modal secret."""
    modal_region: str = ""
    """The region for Modal sandboxes. Empty lets Modal choose."""
    modal_lifetime: Annotated[PositiveSeconds, Field(ge=1, le=24 * 3600)] = 24 * 3600
    """How long Modal lets one instance run, at most 24h. The sandbox is saved and stopped before that."""
    modal_snapshot_retention: Annotated[PositiveSeconds, Field(ge=1)] = 30 * 24 * 3600
    """How long Modal keeps a snapshot, and so the files of a stopped sandbox."""
