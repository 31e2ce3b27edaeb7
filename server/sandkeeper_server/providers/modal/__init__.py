"""Sandboxes on Modal. The SDK is imported at first use, so only by servers that have credentials for it."""

import os
import tomllib
from pathlib import Path

from sandkeeper_server.errors import StartupError
from sandkeeper_server.providers.contract import ProviderContext, ProviderPlugin, SandboxProvider
from sandkeeper_server.providers.modal.settings import ModalSettings

_CREDENTIALS = ("token_id", "access_token", "oidc_token_file", "oauth_refresh_token")


def _has_credentials() -> bool:
    if any(os.environ.get(f"MODAL_{name.upper()}") for name in _CREDENTIALS):
        return True
    path = Path(os.environ.get("MODAL_CONFIG_PATH") or os.path.expanduser("~/.modal.toml"))
    try:
        profiles = tomllib.loads(path.read_text("utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        return False
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read Modal's configuration {path}: {error}") from error
    return any(
        isinstance(profile, dict) and profile.get(name)
        for profile in profiles.values()
        for name in _CREDENTIALS
    )


def _open(settings: ModalSettings, context: ProviderContext) -> SandboxProvider | None:
    if not _has_credentials():
        return None
    from sandkeeper_server.providers.modal.provider import ModalProvider

    return ModalProvider(settings, context)


plugin = ProviderPlugin(ModalSettings, _open)
