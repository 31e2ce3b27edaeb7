from tests.faults.history import BREAK_LINK, END_INSTANCE
from tests.faults.injector import NoTarget
from tests.faults.providers.base import Provider
from tests.harness import modal_backend

_RPCS = (
    *("SandboxCreateV2", "SandboxTerminateV2", "SandboxWaitV2", "SandboxListPage", "ImageGetOrCreate"),
    *("TaskExecStart", "TaskExecStdinWrite", "TaskSnapshotFilesystem"),
)


class Modal(Provider):
    """The stand-in."""

    name = "modal"
    clients = 2
    image = "registry.invalid/debian"
    has_volumes = has_credentials = False
    pause_between_faults = 4

    def __init__(self, stack, directory, images):
        self._modal = stack.enter_context(modal_backend.stand_in(directory))
        self.backend = modal_backend.backend_for(self._modal)

    @property
    def strikes(self):
        return [self._end_instance, self._break_link, self._stall_call, self._fail_call]

    def leftovers(self, data_dir):
        return [f"Modal instance {container.tags}" for container in self._modal.running()]

    def _any_instance(self, injector):
        if not (running := [container for container in self._modal.running() if container.execs]):
            raise NoTarget
        container = injector.rng.choice(running)
        return container, container.tags["sandkeeper-instance"]

    def _end_instance(self, injector):
        container, instance_id = self._any_instance(injector)
        with injector.recording(END_INSTANCE, instance_id):
            self._modal.run(container.terminate())

    def _break_link(self, injector):
        container, instance_id = self._any_instance(injector)

        async def end_relays():
            for execution in container.execs.values():
                execution.process.stdin.close()

        with injector.recording(BREAK_LINK, instance_id):
            self._modal.run(end_relays())

    def _stall_call(self, injector):
        """A held call may take effect late, after its caller has given up or died."""
        rng = injector.rng
        how = {"after_effect": rng.random() < 0.5, "despite_cancellation": rng.random() < 0.5}
        with injector.recording("stall call"), self._modal.hold(rng.choice(_RPCS), **how):
            injector.stall()

    def _fail_call(self, injector):
        rng = injector.rng
        with injector.recording("fail call"):
            self._modal.fail(rng.choice(_RPCS), "UNAVAILABLE", after_effect=rng.random() < 0.5)
