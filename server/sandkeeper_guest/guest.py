"""What every op is given: the parts of the guest, and how they are started and shut down."""

from __future__ import annotations

import _socket

from sandkeeper_guest import history
from sandkeeper_guest.activity import Activity
from sandkeeper_guest.allowance import Allowance
from sandkeeper_guest.config import Config, Defaults
from sandkeeper_guest.errors import GuestError
from sandkeeper_guest.log import Log
from sandkeeper_guest.outbox import Outbox
from sandkeeper_guest.protocol.tunnels import Accept
from sandkeeper_guest.proxy import PROXY_PORT
from sandkeeper_guest.runtime import loop
from sandkeeper_guest.runtime.oom import OomWatch
from sandkeeper_guest.runtime.processes import Processes
from sandkeeper_guest.storage import StateDirectory
from sandkeeper_guest.workdir import make_workdir
from sandkeeper_guest.workload import Workload

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable
    from typing import Any, TypeVar

    from sandkeeper_guest.protocol.supervision import Configure
    from sandkeeper_guest.runtime.links import Link

    T = TypeVar("T")

_HOOK_PATIENCE = 5.0
# A shell needs milliseconds to report its state. However short the grace period is, it gets this long.
_LEAST_PREPARATION = 1.0
# Connections wait here for their turn. Past it the kernel drops handshakes, and later resets some of them.
_PROXY_BACKLOG = 4096


class Guest:
    # These exist once the guest is configured, and until then no other op runs.
    allowance: Allowance
    config: Config
    log: Log
    outbox: Outbox
    workload: Workload

    def __init__(self, defaults: Defaults, run_directory: str, state_directory: str) -> None:
        self.run_directory = run_directory
        """For working files, which end with the instance. Sandboxed code may have deleted them."""
        self.state = StateDirectory(state_directory)
        self.processes = Processes()
        self.oom = OomWatch()
        self.activity = Activity()
        self.before_shutdown: list[Callable[[], Awaitable[object]]] = []
        """Awaited when a stop begins, before any process is signalled."""
        self.after_shutdown: list[Callable[[], Awaitable[object]]] = []
        """Awaited once every process has ended, to save state. The guest may be put back to work later."""
        self.after_resume: list[Callable[[], object]] = []
        """Called when the guest is put back to work after a shutdown."""
        self.service_starts: dict[str, float] = {}
        """When each running service was started, on the monotonic clock."""
        self.proxy_listener: _socket.socket | None = None
        """Set while the proxy is on. Connections wait in its backlog until a server accepts them."""
        self.proxy_link: Link | None = None
        """The link that last configured the guest. No other may accept those connections."""
        self.defaults = defaults
        self.configured = False
        self._parts: dict[object, Any] = {}
        self._shutdown: loop.Task[None] | None = None
        self._prepared: loop.Future[None] = loop.Future()

    def part(self, make: Callable[[Guest], T]) -> T:
        """Where a module of ops keeps its state: `make(guest)` is called once, and its result is kept."""
        if make not in self._parts:
            self._parts[make] = make(self)
        part: T = self._parts[make]
        return part

    def configure(self, op: Configure, packed_history: bytes = b"") -> None:
        """The first call starts the main command. Later ones change only its secrets and its proxy."""
        if self.configured:
            if op.instance_id != self.config.instance_id:
                raise GuestError("INSTANCE_CHANGED", "the guest belongs to another instance")
            self.config.update(op)
        else:
            self.config = config = Config(self.defaults, op, self.run_directory)
            self.allowance = Allowance(op.memory_bytes)
            # Commands may have blocked the workdir's place. The sandbox must start again, to be mended.
            has_run = op.inherits or self.state.belongs_to(config.sandbox_uid)
            make_workdir(config.workdir, config.user, required=not has_run)
            self.state.claim(config.sandbox_uid, inherits=op.inherits)
            if packed_history:
                history.unpack(self.state, packed_history)
            self.log = Log(self.state, config.generation)
            self.outbox = Outbox(self.state, config.instance_id, config.generation)
            self.workload = Workload(config, self.processes, self.log, self.outbox)
            self.workload.start()
            self.activity.touch()
            self.configured = True
        self.log.redactor.set_sandbox_secrets(self.config.secret_env.values())
        self._switch_proxy(self.config.proxy)

    async def shut_down(self, grace: float) -> None:
        """End every process and save all state. The work goes on if its caller leaves.

        Several callers share one shutdown, and processes are killed when the first grace period runs out.
        """
        self.activity.drain(None)
        if self._shutdown is None:
            self.workload.expect_exit()
            prepared: loop.Future[None] = loop.Future()
            self._prepared = prepared
            loop.spawn(_run_hooks(self.before_shutdown)).when_done(lambda: prepared.resolve(None))
            self._shutdown = loop.spawn(self._end_work(grace))
        shutdown, prepared = self._shutdown, self._prepared
        loop.call_later(max(grace, _LEAST_PREPARATION), lambda: prepared.resolve(None))
        await prepared
        try:
            with loop.timeout(grace):
                await shutdown
        except TimeoutError:
            if not shutdown.done:
                await self.processes.end_all(0)
        await shutdown

    async def resume(self, if_drains: int | None) -> None:
        """Take work again, after a drain or a shutdown, unless there has been another since `if_drains`."""
        if shutdown := self._shutdown:
            await shutdown
        if if_drains not in (None, self.activity.drains):
            return
        self.activity.draining = False
        if shutdown and self._shutdown is shutdown:
            self._shutdown = None
            self.workload.start()
            for hook in self.after_resume:
                hook()

    def pass_proxy_to(self, link: Link) -> None:
        """An earlier owner may not know that it is one, and would go on under an outdated network policy."""
        earlier, self.proxy_link = self.proxy_link, link
        if earlier is not None and earlier is not link:
            for call in list(earlier.calls.values()):
                if call.op == Accept.op_name:
                    call.end(GuestError("INTERRUPTED", "another link has taken over the sandbox's proxy"))

    def _switch_proxy(self, on: bool) -> None:
        if on and self.proxy_listener is None:
            listener = _socket.socket(_socket.AF_INET, _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK)
            try:
                listener.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
                listener.bind((b"127.0.0.1", PROXY_PORT))
                listener.listen(_PROXY_BACKLOG)
                self.proxy_listener = listener
            except OSError as error:
                listener.close()
                self.log.note(f"no network: the proxy cannot listen on port {PROXY_PORT}: {error.strerror}")
        elif not on and self.proxy_listener is not None:
            loop.close(self.proxy_listener.detach())
            self.proxy_listener = None

    async def _end_work(self, grace: float) -> None:
        await self._prepared
        await self.processes.end_all(grace)
        await _run_hooks([self.workload.finish, *self.after_shutdown])
        self.log.save()
        self.outbox.save()
        self.state.repair()


async def _run_hooks(hooks: list[Callable[[], Awaitable[object]]]) -> None:
    for hook in hooks:
        try:
            with loop.timeout(_HOOK_PATIENCE):
                await hook()
        except Exception as error:
            loop.report(error)
