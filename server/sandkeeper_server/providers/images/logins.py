"""The credentials that `docker login` keeps for registries."""

import asyncio
import base64
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandkeeper_server.errors import Reason
from sandkeeper_server.providers.contract import ProviderError
from sandkeeper_server.providers.images.references import DOCKER_HUB, qualified, registry_name

_DOCKER_HUB_LOGIN = "https://index.docker.io/v1/"


async def credentials(reference: str) -> dict[str, str] | None:
    """The login for the reference's own registry, and no other: from a credential helper, or `auths`."""
    registry = registry_name(qualified(reference))
    path = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")
    try:
        config = json.loads((await asyncio.to_thread(path.read_bytes)).strip() or b"{}")
        if helper := _entry(config.get("credHelpers"), registry) or config.get("credsStore"):
            return await _ask_helper(helper, _DOCKER_HUB_LOGIN if registry == DOCKER_HUB else registry)
        login = _entry(config.get("auths"), registry) or {}
        if token := login.get("identitytoken"):
            return {"identitytoken": token}
        if encoded := login.get("auth"):
            username, _, password = base64.b64decode(encoded).decode().partition(":")
            return {"username": username, "password": password}
    except FileNotFoundError:
        pass
    except (OSError, ValueError, AttributeError, KeyError, TypeError) as error:
        message = f"cannot read the registry credentials in {path} ({type(error).__name__}); mend the file"
        raise ProviderError(Reason.PROVIDER_FAILED, message) from None
    return None


def _entry(table: dict[str, Any] | None, registry: str) -> Any:
    return next((value for key, value in (table or {}).items() if registry_name(key) == registry), None)


async def _ask_helper(helper: str, server: str) -> dict[str, str] | None:
    """A helper that has no login, or is not installed, leaves the pull anonymous."""
    process = await asyncio.create_subprocess_exec(
        f"docker-credential-{helper}",
        "get",
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
    )
    try:
        output, _ = await process.communicate(server.encode())
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    if process.returncode:
        return None
    login = json.loads(output)
    if login["Username"] == "<token>":
        return {"identitytoken": login["Secret"]}
    return {"username": login["Username"], "password": login["Secret"]}
