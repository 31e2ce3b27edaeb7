"""A session's shell as its user sees it: one shell that lasts, though scripts can end bash at any time.

When a bash process ends, the next script gets a new one, which is given the state that the last reported.
"""

from __future__ import annotations

import _signal as signal

from sandkeeper_guest.errors import CannotStart
from sandkeeper_guest.runtime import loop
from sandkeeper_guest.runtime.descendants import make_tag, tag_environment
from sandkeeper_guest.shell import shell_text
from sandkeeper_guest.shell.quoting import change_directory
from sandkeeper_guest.shell.shell import Shell

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection

    from sandkeeper_guest.guest import Guest
    from sandkeeper_guest.runtime.users import User
    from sandkeeper_guest.shell.kept_state import KeptState
    from sandkeeper_guest.shell.shell_state import ShellState

_HEAD_START_SECONDS = 1.0


class SessionShell:
    """Its caller must run only one script at a time."""

    def __init__(self, guest: Guest, serial: int, cwd: str, kept: KeptState) -> None:
        self.last_exit_code = 0
        self.kept = kept
        self._guest = guest
        self._directory = f"{guest.run_directory}/{serial}"
        self._tag = make_tag(serial, 0)
        self._cwd = cwd
        self._shell: Shell | None = None
        self._early: Shell | None = None
        """One that was started before any script asked for it, and that none has taken."""
        self._early_timer: loop.Timer | None = None
        self._environment: dict[str, str] = {}
        self._live: dict[str, str] = {}
        """The sandbox's secrets and proxy variables, as the bash process has them."""
        self._restarted = False

    @property
    def pid(self) -> int:
        return self._shell.process.pid if self._shell and not self._shell.ended else 0

    async def state(self) -> ShellState:
        """As the last script to finish left it."""
        if self._shell is not None and not self._shell.working:
            await self._shell.settle()
        return self.kept.current()

    async def end(self, *, broken: bool = False) -> None:
        """Kill the bash process. Only if it was `broken` does the next result say that it was restarted."""
        self._restarted |= broken
        if shell := self._shell:
            shell.process.signal(signal.SIGKILL)
            await shell.process.exited
            self._shell = None

    def take_restarted(self) -> bool:
        """Whether a bash process has been lost since this was last asked."""
        restarted, self._restarted = self._restarted, False
        return restarted

    def start_early(self, user: User, environment: dict[str, str], live: dict[str, str]) -> None:
        """Start bash for a script that is probably on its way.

        Other work could change what bash finds as it starts, so any that comes first ends this one. So does
        a second with no work, and a sandbox that runs no script then has no shell.
        """
        self._begin_afresh(environment, live)
        self._early = self._spawn(user)
        self._early_timer = loop.call_later(_HEAD_START_SECONDS, self._end_early)
        self._guest.activity.before_first_work = self._end_early

    def take_early(self) -> None:
        """A script has come. Call it before that is admitted as work."""
        if self._stop_early_timer():
            self._shell, self._early = self._early, None

    def _end_early(self) -> None:
        if self._stop_early_timer() and self._early:
            self._early.process.signal(signal.SIGKILL)

    def _stop_early_timer(self) -> bool:
        """Whether an early shell was still on offer."""
        timer, self._early_timer = self._early_timer, None
        if timer is not None:
            timer.cancel()
        return timer is not None

    async def idle_shell(
        self, user: User, environment: dict[str, str], live: Callable[[], dict[str, str]]
    ) -> Shell:
        """A bash process that is ready for a script. `live` gives the current secrets and proxy variables."""
        if shell := self._shell:
            await shell.settle()
            if not shell.ended:
                return shell
            self._shell, self._restarted = None, True
        if early := self._early:
            await early.process.exited  # Its end removes the working files, which the next one will reuse.
            self._early = None
        self._begin_afresh(environment, live())
        shell = await self._start(user)
        if shell.ended and not self._guest.activity.draining and shell.process.exited.result() >= 0:
            # Restoring the state made bash exit. Without the state, the session can at least run scripts.
            self.kept.discard()
            self._restarted = True
            shell = await self._start(user)
        if shell.ended:
            raise CannotStart("bash ended as it started; check BASH_ENV and the sandbox's limits")
        return shell

    def switch_scope(self, names: list[str], secrets: Collection[str], live: dict[str, str]) -> bytes:
        """Bash commands that undo the last script's own `env` and `cwd`, and apply any change in `live`.

        `names` are the variables that hold for the next script only, and `secrets` their secret values.
        """
        stale, lines = self.kept.scoped, b""
        if secrets or live != self._live:
            self.kept.keep_off_disk([*secrets, *self._guest.config.secret_env.values()])
            changed = [name for name in self._live | live if live.get(name) != self._live.get(name)]
            self.kept.current().forget(changed)
            stale, self._live = stale + changed, live
        if "PWD" in stale:
            # If the shell's own directory is gone, it ends up here, and not in the last script's `cwd`.
            lines = change_directory(self._cwd) + b"\n"
        if stale:
            lines += self.kept.current().assignments(stale, self._environment | live)
        self.kept.scoped = names
        return lines

    def _begin_afresh(self, environment: dict[str, str], live: dict[str, str]) -> None:
        self._environment, self._live = environment, live
        self.kept.scoped = []
        self.kept.keep_off_disk(self._guest.config.secret_env.values())

    def _keep(self, dump: bytes) -> None:
        if self._early is None:
            self.kept.take(dump, self._environment, self._live)

    def _spawn(self, user: User) -> Shell:
        state = self.kept.current()
        shell = Shell(self._directory, user, self._keep)
        restore = change_directory(state.directory or self._cwd) + b"\n" + state.script()
        env = self._environment | self._live | tag_environment(self._tag)
        shell.start(self._guest.processes, env, shell_text.state_file(self._cwd, restore))
        return shell

    async def _start(self, user: User) -> Shell:
        shell = self._shell = self._spawn(user)
        await shell.settle()
        if shell.ended:
            self._shell = None
            if failure := await shell.process.started:
                raise failure.explain("bash", "/")
        return shell
