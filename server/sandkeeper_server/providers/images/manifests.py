"""The JSON documents that describe an image, in their OCI and Docker forms. Whoever wrote them is hostile."""

import base64
import hashlib
import platform
from collections.abc import Sequence
from typing import Annotated, TypeVar

from pydantic import BaseModel, Field, StringConstraints, ValidationError

MEDIA_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
CONFIG_MEDIA_TYPES = (
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
)
MAX_DOCUMENT_BYTES = 4 << 20
MAX_LAYERS = 127
"""As in Docker. The names of this many layers fit in the options of one overlay mount."""

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "i686": "386", "armv7l": "arm"}
ARCHITECTURE = _ARCHITECTURES.get(platform.machine(), platform.machine())
# Every processor of the architecture can run these. Other variants, such as amd64's v3, need newer ones.
_BASE_VARIANTS = {"amd64": "v1", "arm64": "v8", "arm": "v7"}
_LAYER_NAME_LENGTH = 20

Digest = Annotated[str, StringConstraints(pattern=r"^(sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128})$")]
_Text = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$")]


class BadImage(Exception):
    """The image is malformed or past a limit, so trying again cannot help."""


class Platform(BaseModel):
    os: str = ""
    architecture: str = ""
    variant: str | None = None

    @property
    def runs_here(self) -> bool:
        return self.os in ("", "linux") and self.architecture in ("", ARCHITECTURE)

    def __str__(self) -> str:
        return "/".join(filter(None, (self.os, self.architecture, self.variant)))


class Descriptor(BaseModel):
    media_type: str = Field(default="", alias="mediaType")
    digest: Digest
    size: int = Field(ge=0)
    platform: Platform | None = None


class Manifest(BaseModel):
    """An index has `manifests`, one for each platform. An image has `config` and `layers`."""

    manifests: list[Descriptor] | None = None
    config: Descriptor | None = None
    layers: list[Descriptor] | None = None

    def for_this_host(self) -> Descriptor | None:
        """The best entry of an index: one that names this platform, or else one that names none."""
        variants = (None, "", _BASE_VARIANTS.get(ARCHITECTURE))
        entries = sorted(self.manifests or (), key=lambda entry: entry.platform is None)
        for entry in entries:
            if entry.platform is None or (entry.platform.runs_here and entry.platform.variant in variants):
                return entry
        return None


class Defaults(BaseModel):
    env: list[_Text] | None = Field(default=None, alias="Env")
    user: _Text | None = Field(default=None, alias="User")
    workdir: _Text | None = Field(default=None, alias="WorkingDir")


class RootFileSystem(BaseModel):
    diff_ids: list[Digest]
    """The digest of each layer's uncompressed tar."""


class Config(Platform):
    config: Defaults | None = None
    rootfs: RootFileSystem


Document = TypeVar("Document", bound=BaseModel)


def parse(kind: type[Document], content: bytes) -> Document:
    try:
        return kind.model_validate_json(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "JSON"
        raise BadImage(f"its {kind.__name__.lower()} is malformed ({where}: {first['msg']})") from None


def digest_of(content: bytes, like: str = "sha256:") -> str:
    algorithm = like.partition(":")[0]
    return f"{algorithm}:{hashlib.new(algorithm, content).hexdigest()}"


def layer_names(diff_ids: Sequence[str]) -> list[str]:
    """Each name stands for a layer and all below it, since how a layer unpacks depends on those.

    A layer that an image has twice therefore gets two names, as overlayfs requires.
    """
    names, chain = [], b""
    for diff_id in diff_ids:
        chain = hashlib.sha256(chain + diff_id.encode()).digest()
        names.append(base64.b32encode(chain).decode().lower()[:_LAYER_NAME_LENGTH])
    return names
