"""The server's settings: every component's group, and every installed provider's, in one namespace."""

import os
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from pydantic import Field, create_model

from sandkeeper_server.api.listener import ListenerSettings
from sandkeeper_server.api.rpc import CallSettings
from sandkeeper_server.events.settings import EventSettings
from sandkeeper_server.gateway.settings import EgressSettings, GatewaySettings
from sandkeeper_server.lifecycle.settings import LifecycleSettings
from sandkeeper_server.observability.telemetry import TelemetrySettings
from sandkeeper_server.providers.contract import ProviderPlugin
from sandkeeper_server.store.settings import StoreSettings
from sandkeeper_server.units import PositiveSeconds, SettingsGroup


def _default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "sandkeeper"


class ServerSettings(SettingsGroup):
    data_dir: Path = Field(default_factory=_default_data_dir)
    """For the database and sandboxes. By default sandkeeper in ~/.local/share ($XDG_DATA_HOME)."""
    advertise_address: str = ""
    """Where other replicas send callers for the sandboxes on this host. By default the listen address."""
    shutdown_timeout: PositiveSeconds = 20
    """How long after SIGTERM the server exits, whatever it still waits for. Sandboxes go on either way."""
    ephemeral: bool = False
    """For scripts and tests: exit when stdin closes, and at exit destroy every sandbox and snapshot."""


# Pydantic lists the fields of the last base first.
class Settings(
    TelemetrySettings,
    EgressSettings,
    GatewaySettings,
    EventSettings,
    LifecycleSettings,
    CallSettings,
    StoreSettings,
    ServerSettings,
    ListenerSettings,
):
    pass


@cache
def provider_plugins() -> dict[str, ProviderPlugin]:
    return {entry.name: entry.load() for entry in entry_points(group="sandkeeper.providers")}


@cache
def settings_model() -> type[Settings]:
    groups: list[Any] = [plugin.settings for plugin in provider_plugins().values()]
    return create_model("Settings", __base__=(*groups, Settings))
