"""Sandkeeper as a sandbox client of the OpenAI Agents SDK."""

from sandkeeper.adapters.extras import require_extra

require_extra("openai-agents", module="agents")

from collections.abc import Mapping, Sequence
from typing import Unpack
from uuid import uuid4

from agents.sandbox import Manifest, SnapshotSpec, resolve_snapshot
from agents.sandbox.session import (
    BaseSandboxClient,
    Dependencies,
    Instrumentation,
    SandboxSession,
    SandboxSessionState,
)
from agents.sandbox.snapshot import SnapshotBase

from sandkeeper import AsyncClient, SandboxOptions
from sandkeeper.adapters.leases import Leases
from sandkeeper.adapters.openai_agents.session import SandkeeperSandboxSession, SandkeeperSessionState

__all__ = ["SandkeeperSandboxClient", "SandkeeperSandboxSession", "SandkeeperSessionState"]


class SandkeeperSandboxClient(BaseSandboxClient[None]):
    """Gives each session a sandbox, which is destroyed when the session ends, or stopped if `keep` is set.

    The sandbox's options are given here, not to a run. So no secret of theirs is in a saved state, and
    nothing in a saved state can change them.
    """

    backend_id = "sandkeeper"
    supports_default_options = True

    def __init__(
        self,
        client: AsyncClient,
        *,
        keep: bool = False,
        exposed_ports: Sequence[int] = (),
        labels: Mapping[str, str] | None = None,
        instrumentation: Instrumentation | None = None,
        dependencies: Dependencies | None = None,
        **options: Unpack[SandboxOptions],
    ) -> None:
        if options.get("workdir"):
            raise TypeError("the workdir is the manifest's root; give Manifest(root=...) instead")
        self._leases = Leases(client, "openai-agents", labels, options)
        self._keep = keep
        self._exposed_ports = tuple(exposed_ports)
        self._instrumentation = instrumentation
        self._dependencies = dependencies

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: None = None,
    ) -> SandboxSession:
        """The sandbox is created when the session starts."""
        if options is not None:
            raise TypeError("give the sandbox's options to SandkeeperSandboxClient, not to the run")
        session_id = uuid4()
        state = SandkeeperSessionState(
            session_id=session_id,
            manifest=self._validate_manifest_for_create(manifest or Manifest()),
            snapshot=resolve_snapshot(snapshot, str(session_id)),
        )
        return self._session(state)

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        """It starts in its old sandbox or, if that is gone, in a new one filled from its snapshot."""
        if not isinstance(state, SandkeeperSessionState):
            raise TypeError(f"the state is of the sandbox client {state.type!r}, not {self.backend_id!r}")
        state.assert_path_grants_rebound()
        return self._session(state)

    def _session(self, state: SandkeeperSessionState) -> SandboxSession:
        own_state = state.model_copy(update={"exposed_ports": self._exposed_ports})
        session = SandkeeperSandboxSession(own_state, self._leases, keep=self._keep)
        return self._wrap_session(session, instrumentation=self._instrumentation)

    async def delete(self, session: SandboxSession) -> SandboxSession:
        """The runner calls this after every run, so it too only stops a sandbox that is to be kept."""
        await session._inner.shutdown()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, SandkeeperSessionState)
