"""The names of images, as `docker pull` reads them: [REGISTRY/]REPOSITORY[:TAG][@DIGEST]."""

import re
from dataclasses import dataclass
from typing import Self

from sandkeeper_server.errors import Reason
from sandkeeper_server.providers.contract import ProviderError

DOCKER_HUB = "docker.io"

_DOCKER_HUB_HOST = "registry-1.docker.io"
_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_HOST = r"(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9A-Fa-f:]+\])(?::[0-9]+)?"
_REFERENCE = re.compile(
    rf"(?:{_HOST}/)?{_COMPONENT}(?:/{_COMPONENT})*(?::\w[\w.-]{{0,127}})?(?:@sha(?:256|512):[0-9a-f]{{64,128}})?",
    re.ASCII,
)
_MAX_REFERENCE = 512


SCRATCH = "scratch"
"""The image with no files, which no registry has."""


def is_reference(text: str) -> bool:
    """A reference is put into URLs and Dockerfiles without quoting, so nothing else may be accepted."""
    return len(text) <= _MAX_REFERENCE and _REFERENCE.fullmatch(qualified(text)) is not None


def check(image: str) -> None:
    """Refuse a `spec.image` that is neither empty nor a reference."""
    if image:
        Reference.parse(image)


@dataclass(frozen=True)
class Reference:
    registry: str
    repository: str
    tag: str
    digest: str
    """If there is one, the tag is ignored."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not is_reference(text):
            message = "spec.image: expected a lower-case image reference, such as debian:12-slim"
            raise ProviderError(Reason.INVALID_ARGUMENT, message, metadata={"field": "spec.image"})
        address, _, rest = qualified(text).partition("/")
        name, _, digest = rest.partition("@")
        repository, _, tag = name.partition(":")
        registry = registry_name(address)
        if registry == DOCKER_HUB and "/" not in repository:
            repository = f"library/{repository}"
        return cls(registry, repository, tag or "latest", digest)

    @property
    def host(self) -> str:
        """Where the registry is served, with its port if it has one."""
        return _DOCKER_HUB_HOST if self.registry == DOCKER_HUB else self.registry

    def __str__(self) -> str:
        """The same for every spelling of the reference, and read back as the same image."""
        name = f"{self.registry}/{self.repository}"
        if qualified(name) != name:
            # Only a capital marks a host with no dot. Without one it would get Docker Hub's login.
            name = f"{self.registry.upper()}/{self.repository}"
        return name + (f"@{self.digest}" if self.digest else f":{self.tag}")


def qualified(reference: str) -> str:
    """The reference with its registry in front."""
    first, slash, _ = reference.partition("/")
    if slash and ("." in first or ":" in first or first == "localhost" or first != first.lower()):
        return reference
    return f"{DOCKER_HUB}/{reference}"


def registry_name(address: str) -> str:
    """The registry of a qualified reference or a URL, in one spelling."""
    host = address.split("://")[-1].partition("/")[0].lower()
    return DOCKER_HUB if host in ("index.docker.io", _DOCKER_HUB_HOST) else host


def not_found(reference: str, cause: str) -> ProviderError:
    message = f"spec.image: cannot get {reference} ({cause[:500]}); check its name, and `docker login`"
    return ProviderError(Reason.IMAGE_NOT_FOUND, message, metadata={"field": "spec.image"})
