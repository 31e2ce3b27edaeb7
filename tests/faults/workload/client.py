"""One simulated user, and the steps that many operations share."""

import time
from dataclasses import dataclass
from random import Random

from sandkeeper.v1.command_pb2 import COMMAND_OUTCOME_EXITED
from tests.faults.caller import Caller
from tests.faults.deployment import Deployment
from tests.faults.history import History, Reading
from tests.faults.workload.population import Population


class SandboxGone(Exception):
    """Another client or a fault has ended the sandbox that an operation was using."""


@dataclass
class Client:
    caller: Caller
    deployment: Deployment
    population: Population
    history: History
    rng: Random

    @property
    def provider(self):
        return self.population.provider

    def new_id(self, kind):
        return self.population.new_id(kind)

    def any_sandbox(self):
        return self.population.pick(self.rng, self.population.sandboxes)

    def take(self, among):
        return self.population.pick(self.rng, among, remove=True)

    def doubt(self, remove):
        self.population.doubts.append((time.monotonic(), remove))

    def note(self, subject, expected, received):
        self.history.readings.append(Reading.of(subject, expected, received))

    def call(self, method, **request):
        """Most callers retry; some leave after one attempt."""
        call = (self.caller.insist if self.rng.random() < 0.8 else self.caller.once)(method, **request)
        if call.reason == "FILES_LOST" and self.population.forget(call.sandbox_id):
            self.caller.insist("DestroySandbox", sandbox_id=call.sandbox_id)
        return call

    def require(self, method, **request):
        """The response. Whether an error was in order is for the checkers to say."""
        if (call := self.caller.insist(method, **request)).failure:
            raise SandboxGone
        return call.response

    def traced(self, script=":"):
        """The fields of a command that leaves its id in `runs` each time that it runs."""
        command_id = self.new_id("command")
        return {"command_id": command_id, "command": {"script": f"echo {command_id} >> runs; {script}"}}

    def run_to_end(self, sandbox_id, script):
        """The output of a script that can be repeated, as it is when a stop or a fault cuts it short."""
        for _ in self.caller.budgets(f"running {script!r} in {sandbox_id}"):
            call = self.caller.insist("Exec", sandbox_id=sandbox_id, **self.traced(script))
            if call.failure:
                raise SandboxGone
            if call.exited_zero:
                return call.response.stdout.text
        raise AssertionError

    def expect_in_new_sandbox(self, subject, expected, script, **spec):
        """Notes what the script prints in a sandbox of its own."""
        request = {"spec": spec | {"provider": self.provider.name}, "command": {"argv": ["sh", "-c", script]}}
        for _ in self.caller.budgets(f"reading {subject}"):
            response = self.require("RunOnce", **request)
            if response.result.outcome == COMMAND_OUTCOME_EXITED:
                return self.note(subject, expected, response.stdout.text.encode())
        raise AssertionError
