from typing import Annotated, Any, Self

from pydantic import Field, StringConstraints

from sandkeeper_server.net.addresses import AddressRange
from sandkeeper_server.units import Bytes, SettingsGroup

_OWN_USER_DEFAULTS: dict[str, Any] = {
    "registry_allowed_networks": ("0.0.0.0/0", "::/0"),
    "insecure_registries": ("localhost", "127.0.0.0/8", "::1/128"),
}

_Registry = Annotated[
    str, StringConstraints(strip_whitespace=True, to_lower=True, pattern=r"^[\w.:\[\]-]+(/\d{1,3})?$")
]


class ImageSettings(SettingsGroup):
    local_image_cache: Bytes = Bytes(10 << 30)
    """How much disk the layers that no sandbox or snapshot uses may take, before the oldest are removed."""
    local_image_max_size: Bytes = Field(default=Bytes(32 << 30), gt=0)
    """The most that an image's layers may take once they are unpacked."""
    local_image_max_entries: int = Field(default=2_000_000, gt=0)
    """The most files, directories and links that an image's layers may have."""
    registry_allowed_networks: tuple[AddressRange, ...] = ()
    """Private address ranges that the server may pull images from."""
    insecure_registries: tuple[_Registry, ...] = ()
    """Registries that may use plain HTTP or any certificate, each as HOST, HOST:PORT or an address range."""

    def for_own_user(self) -> Self:
        """For pulls by the user who runs the server, and who can reach private addresses anyway."""
        private = ImageSettings(**_OWN_USER_DEFAULTS)
        unset = _OWN_USER_DEFAULTS.keys() - self.model_fields_set
        return self.model_copy(update={name: getattr(private, name) for name in unset})
