"""Says what this host supports, and how to fix what it does not."""

import asyncio
import json
import secrets
import signal
import sys
import tempfile
from collections.abc import Coroutine
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sandkeeper_server.clock import Clock
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import SandkeeperError, StartupError
from sandkeeper_server.providers.contract import Capabilities, ProviderContext
from sandkeeper_server.providers.local import ids
from sandkeeper_server.providers.local.forks import Forks
from sandkeeper_server.providers.local.host import Host
from sandkeeper_server.providers.local.provider import LocalProvider
from sandkeeper_server.startup.settings import Settings, provider_plugins

_REACH_SECONDS = 10
_DIAGNOSIS_SECONDS = 90
_UPGRADES_FIX = "use an image, or run the server as root on Linux 5.19 or later, with /usr not on an overlay"
_OVERLAYS_FIX = "use Linux 5.12 or later, and a data directory not on an overlay"


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    fix: str = ""
    optional: bool = False
    """Failing it is no fault, as for a provider that nobody configured."""


def report(settings: Settings, *, as_json: bool) -> int:
    """Returns the exit code, which is 0 when the default provider works."""
    # Test on the data directory's file system, which decides what works, but apart from a server's files.
    beside_data = settings.data_dir if settings.data_dir.is_dir() else None
    with tempfile.TemporaryDirectory(prefix="doctor-", dir=beside_data) as directory:
        checks = [
            check
            for name in provider_plugins()
            for check in _run_until_terminated(_check_provider(name, settings, Path(directory)))
        ]
    if as_json:
        print(json.dumps([asdict(check) for check in checks]))
    else:
        for check in checks:
            mark = "yes" if check.ok else "-" if check.optional else "no"
            print(f"{mark:4}{check.name}: {check.detail}")
            if check.fix:
                print(f"    fix: {check.fix}")
    return (
        0
        if any(check.ok and check.name == f"{settings.default_provider} provider" for check in checks)
        else 1
    )


def _run_until_terminated(checking: Coroutine[Any, Any, list[Check]]) -> list[Check]:
    """SIGTERM unwinds it as Ctrl-C does. No server would ever remove what its own deployment left."""
    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        task = loop.create_task(checking)
        loop.add_signal_handler(signal.SIGTERM, task.cancel)
        try:
            return runner.run(asyncio.wait_for(task, None))
        except asyncio.CancelledError:
            sys.exit(128 + signal.SIGTERM)


async def _check_provider(name: str, settings: Settings, directory: Path) -> list[Check]:
    title = f"{name} provider"
    context = ProviderContext(secrets.token_hex(8), directory / name, Clock())
    try:
        if name == "local":
            ids.copy_record(settings.data_dir / name, context.directory)
        provider = await provider_plugins()[name].open_provider(settings, context)
        if provider is None:
            if name == settings.default_provider:
                return [Check(title, False, "it is the default, but not configured", "see docs/providers.md")]
            return [Check(title, False, "not configured (optional; see docs/providers.md)", optional=True)]
        try:
            await provider.list(Deadline.after(_REACH_SECONDS))
            findings = await provider.diagnose(Deadline.after(_DIAGNOSIS_SECONDS))
        finally:
            await provider.close()
    except (StartupError, SandkeeperError, ImportError, OSError) as error:
        return [Check(title, False, str(error))]
    ready = all(finding.ok for finding in findings)
    return [
        Check(title, ready, "ready" if ready else "it cannot run sandboxes"),
        *(Check(**asdict(finding)) for finding in findings),
        *(_local_checks(provider) if isinstance(provider, LocalProvider) else ()),
    ]


def _local_checks(provider: LocalProvider) -> list[Check]:
    host, can = provider.host, provider.capabilities
    images = Check("images", True, "pulled and run with no daemon")
    if not can.images:
        images = Check("images", False, "not on the local provider", host.why_no_images)
    return [_level(host), images, *_limit_checks(can, host.cgroups.why_missing)]


def _level(host: Host) -> Check:
    if host.ids.why_one:
        return Check(
            "root", False, "sandboxes have one id: no sudo, users or system packages", host.ids.why_one
        )
    if isinstance(host.launcher, Forks) and host.launcher.tools_are_editable:
        return Check("root", True, "sandboxes have 65,536 ids: sudo, users and any package")
    detail = "sandboxes have 65,536 ids: sudo, users and new packages, but no upgrades of the host's tools"
    return Check("root", True, detail, _UPGRADES_FIX)


def _limit_checks(can: Capabilities, fix: str) -> list[Check]:
    limits = {"memory": can.memory_limit, "CPU": can.cpu_limit, "process": can.process_limit}
    checks = [
        Check(f"{name} limits", True, "enforced")
        if enforced
        else Check(f"{name} limits", False, "not enforced, so a spec that asks is refused", fix)
        for name, enforced in limits.items()
    ]
    if can.copy_on_write_forks:
        return [*checks, Check("overlays", True, "forks share their snapshot's files")]
    return [*checks, Check("overlays", False, "forks copy their snapshot's files", _OVERLAYS_FIX)]
