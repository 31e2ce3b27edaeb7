"""The sandbox's main command and its health. Restarting is the server's decision, not the guest's."""

from __future__ import annotations

import os
from time import monotonic, time

from sandkeeper_guest.output import Output
from sandkeeper_guest.protocol.supervision import Health, MainExit
from sandkeeper_guest.runtime import loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandkeeper_guest.config import Config
    from sandkeeper_guest.log import Log
    from sandkeeper_guest.outbox import Outbox
    from sandkeeper_guest.protocol.supervision import HealthCheck
    from sandkeeper_guest.runtime.processes import Process, Processes

# Until the first pass, checks come quickly and then ever more slowly, so that a create returns early.
_FIRST_RETRY = 0.01
_LONGEST_RETRY = 0.5


class Workload:
    def __init__(self, config: Config, processes: Processes, log: Log, outbox: Outbox) -> None:
        self.health = _health(False, "not checked yet")
        self.exit: MainExit | None = None
        """How the main command ended, unless a stop ended it."""
        self._config = config
        self._processes = processes
        self._log = log
        self._outbox = outbox
        self._ready = False
        self._stopping = False
        self._changed = loop.Signal()
        self._main: loop.Task[None] | None = None
        self._monitor: loop.Task[None] | None = None

    def start(self) -> None:
        self.start_time = monotonic()
        self._stopping = False
        if self._config.main_command and self.exit is None:
            self._main = loop.spawn(self._run_main())
        elif not self._config.main_command:
            self._begin_checks()

    def expect_exit(self) -> None:
        self._stopping = True
        if self._monitor is not None:
            self._monitor.cancel()
        self._changed.notify()

    async def finish(self) -> None:
        """Wait until the main command's last output is in the log."""
        if self._main is not None:
            await self._main

    async def settled(self) -> None:
        """Wait until the sandbox has been healthy, or never will be."""
        while not (self._ready or self._stopping or self.exit):
            await self._changed.wait()

    async def check(self) -> Health:
        """Check now. The answer does not count towards the failure threshold."""
        if self.exit is not None or self._config.health_check is None:
            return _health(self.health.healthy, self.health.detail)
        from sandkeeper_guest.probes import probe

        problem = await probe(self._config, self._processes)
        return _health(not problem, os.fsdecode(self._log.redactor.redact(os.fsencode(problem))))

    def _begin_checks(self) -> None:
        if self._config.health_check is None:
            self._set_health(_health(True, ""))
        elif not self._stopping:
            self._monitor = loop.spawn(self._watch_health(self._config.health_check))

    async def _watch_health(self, check: HealthCheck) -> None:
        retry = _FIRST_RETRY
        while not (result := await self.check()).healthy and not self._ready:
            self.health = result
            await loop.sleep(min(retry, check["interval"]))
            retry = min(retry * 1.5, _LONGEST_RETRY)
        failures = 0
        while True:
            failures = 0 if result.healthy else failures + 1
            if failures == 0 or failures >= check["failure_threshold"]:
                self._set_health(result)
            await loop.sleep(check["interval"])
            result = await self.check()

    def _set_health(self, health: Health) -> None:
        if self._ready and health.healthy != self.health.healthy:
            self._log.note(f"health check failed: {health.detail}" if health.detail else "healthy again")
            # This notice only wakes the server, whose next heartbeat finds the same.
            if not self._outbox.full:
                self._outbox.append("health_changed", **vars(health))
        self.health = health
        self._ready = True
        self._changed.notify()

    async def _run_main(self) -> None:
        outputs: list[Output] = []
        start_error = ""
        try:
            process = self._spawn_main(outputs)
        except OSError as error:
            code, start_error = 126, f"cannot start a process: {error.strerror}"
        else:
            if failure := await process.started:
                subject = self._config.workdir if failure.step == "cwd" else self._config.main_command[0]
                start_error = f"{subject[:256]}: {os.strerror(failure.errno)}"
            else:
                self._begin_checks()
            code = await process.exited
        for output in outputs:
            output.release()
        if not self._stopping:
            self._record_exit(code, start_error)

    def _spawn_main(self, outputs: list[Output]) -> Process:
        config, fds = self._config, {}
        try:
            for number, stream in ((1, "stdout"), (2, "stderr")):
                source, fds[number] = config.user.pipe()
                os.set_blocking(source, False)
                outputs.append(Output(source, self._log.writer("main", stream)))
            env = config.environment(config.user) | config.live_env
            return self._processes.spawn(
                config.main_command, env=env, cwd=config.workdir, user=config.user, fds=fds
            )
        finally:
            for fd in fds.values():
                os.close(fd)

    def _record_exit(self, code: int, start_error: str) -> None:
        if start_error:
            detail = f"the main command did not start: {start_error}"
        elif code < 0:
            detail = f"the main command was ended by signal {-code}"
        else:
            detail = f"the main command exited with code {code}"
        if self._monitor is not None:
            self._monitor.cancel()
        self.health = _health(False, detail)
        exit_code = 128 - code if code < 0 else code
        self.exit = MainExit(exit_code=exit_code, signal=max(0, -code), detail=detail, time=time())
        self._log.note(detail)
        self._log.save()
        self._outbox.append("main_exited", **vars(self.exit))
        self._changed.notify()


def _health(healthy: bool, detail: str) -> Health:
    return Health(healthy=healthy, detail=detail, time=time())
