"""Short-lived Pods that find out what the API does not tell, and the memory of what they found.

    image     the digest that a name stands for, and the image's user
    control   that the isolation target answers a Pod which no policy confines

An answer is used at once even when it is old, and is renewed in the background. So only the first sandbox of
an image waits for a trial. Isolation rests on the control, so that answer is not used once it is very old or
its renewal has failed.
"""

import asyncio
import json
import math
import re
import secrets
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import astuple, dataclass, field

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason, SandkeeperError, printable
from sandkeeper_server.observability.tracing import leave_trace
from sandkeeper_server.providers.contract import ProviderContext, ProviderError
from sandkeeper_server.providers.durable_files import write_durably
from sandkeeper_server.providers.kubernetes import names
from sandkeeper_server.providers.kubernetes.api import Json
from sandkeeper_server.providers.kubernetes.manifests import Manifests
from sandkeeper_server.providers.kubernetes.names import Names
from sandkeeper_server.providers.kubernetes.pods import Pods
from sandkeeper_server.providers.kubernetes.runtime import Runtime, RuntimeMaps
from sandkeeper_server.providers.kubernetes.status import Pod
from sandkeeper_server.tasks import OwnedTasks

_FRESH_SECONDS = 300
_CONTROL_SECONDS = 3600
_LONGEST_TRIAL = 3600
_LONGEST_RUN = 60
"""Pulling may take long, but running may not: an image could keep a Pod that is in no tenant's quota."""
_UNWANTED_SECONDS = 15
"""A trial that has not begun to run is given up when nobody has asked about it for this long."""
_QUIET_SECONDS = 10
_RECHECK_SECONDS = 1
_REMOVE_SECONDS = 3
_LEFT_OVER_SECONDS = 300
_READING_SECONDS = 15
"""A server that still waits for a trial has read its outcome, and removed it, well within this time."""
_MAX_ANSWERS = 1000
_USER = re.compile(r"\d{1,10}(:\d{1,10})?", re.ASCII)


class NoRoom(ProviderError):
    """The message is the scheduler's."""

    def __init__(self, message: str) -> None:
        super().__init__(Reason.CAPACITY, message)


@dataclass(frozen=True)
class Answer:
    image: str
    """Pinned by its digest. The control's is empty."""
    user: str
    time: float


@dataclass
class _Trial:
    task: asyncio.Task[Answer] = field(init=False)
    asked_time: float
    pod: Pod | None = None


class Trials:
    def __init__(
        self, pods: Pods, manifests: Manifests, runtime: RuntimeMaps, context: ProviderContext, cluster: str
    ) -> None:
        """Answers that were stored for another `cluster` are not used."""
        self._pods = pods
        self._manifests = manifests
        self._runtime = runtime
        self._clock = context.clock
        self._names = Names(context.deployment)
        self._path = context.directory / "trials.json"
        self._cluster = cluster
        self._answers: dict[str, Answer] = {}
        self._running: dict[str, _Trial] = {}
        self._removal_times: dict[str, float] = {}
        """By name, for the trials that this server does not wait for."""
        self._saving = asyncio.Lock()
        self._tasks = OwnedTasks()

    def load(self) -> None:
        """It blocks. The file only saves time, so one that cannot be read is ignored."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(self._path.read_bytes())[self._cluster]
            self._answers = {key: Answer(*fields) for key, fields in stored.items()}

    async def image(
        self, image: str, report: Callable[[str], None] | None = None, *, fresh: bool = False
    ) -> Answer:
        """Raises `NoRoom` while the trial cannot be scheduled; it keeps its place if that is asked again."""
        if report and image not in self._answers:
            report(f"pulling {image} on a node, to learn its digest and user")

        def manifest(name: str, runtime: Runtime) -> Json:
            return self._manifests.image_trial(name, image, runtime)

        return await self._ask(image, manifest, self._read_image, report, fresh=fresh)

    async def control(self, target: str) -> None:
        known = self._answers.get(key := f"control {target}")
        too_old = known is not None and self._clock.now() > known.time + _CONTROL_SECONDS
        await self._ask(key, self._manifests.control_trial, self._read_control, fresh=too_old)

    def forget(self, pinned: str) -> None:
        """A node could not get this digest, so the names that stood for it must be tried again."""
        self._answers = {key: answer for key, answer in self._answers.items() if answer.image != pinned}

    async def remove_leftovers(self, pods: Collection[Pod]) -> None:
        """Those of a server that was killed. Each is kept while another replica could be waiting for it."""
        now = self._clock.now()
        awaited = {trial.pod.name for trial in self._running.values() if trial.pod}
        others = [pod for pod in pods if not (pod.instance or pod.name in awaited)]
        times = self._removal_times = {
            pod.name: min(self._removal_times.get(pod.name, math.inf), now + _longest_use(pod, now))
            for pod in others
        }
        for pod in others:
            longest = _LEFT_OVER_SECONDS if pod.has_ended(now) or pod.unschedulable else _LONGEST_TRIAL
            if now > min(pod.create_time + longest, times[pod.name]):
                await self._pods.delete(pod.name)

    async def close(self) -> None:
        await self._tasks.close()

    async def _ask(
        self,
        key: str,
        manifest: Callable[[str, Runtime], Json],
        read: Callable[[Pod], Answer],
        report: Callable[[str], None] | None = None,
        *,
        fresh: bool,
    ) -> Answer:
        known, now = self._answers.get(key), self._clock.now()
        if known and (key == known.image or now < known.time + _FRESH_SECONDS):
            return known
        if (trial := self._running.get(key)) is None:
            trial = self._running[key] = _Trial(now)
            trial.task = self._tasks.spawn(self._run(key, trial, manifest, read), f"trial of {key}")
        if known and not fresh:
            return known
        told = ""
        while not trial.task.done():
            trial.asked_time = self._clock.now()
            if trial.pod and trial.pod.unschedulable:
                raise NoRoom(trial.pod.waiting_for)
            if (
                report
                and trial.pod
                and trial.asked_time > now + _QUIET_SECONDS
                and told != trial.pod.waiting_for
            ):
                told = trial.pod.waiting_for
                report(f"waiting for the Pod {trial.pod.name}: {told}")
            await asyncio.wait([trial.task], timeout=_RECHECK_SECONDS)
        return trial.task.result()

    async def _run(
        self, key: str, trial: _Trial, manifest: Callable[[str, Runtime], Json], read: Callable[[Pod], Answer]
    ) -> Answer:
        leave_trace()
        name = self._names.of(f"trial-{secrets.token_hex(8)}")
        try:
            async with Deadline.after(_LONGEST_TRIAL).phase("image", traced=False):
                trial.pod = await self._pods.create(manifest(name, await self._runtime.provide()))
                answer = read(await self._outcome(trial, trial.pod))
            await self._keep(key, answer)
            return answer
        except SandkeeperError:
            if (known := self._answers.pop(key, None)) and known.image:
                # It counts as new, or every create would begin another trial.
                self._answers[key] = Answer(known.image, known.user, self._clock.now())
            await self._store()
            raise
        finally:
            del self._running[key]
            with suppress(SandkeeperError):
                async with Deadline.after(_REMOVE_SECONDS).phase("terminate", traced=False):
                    await self._pods.delete(name)

    async def _outcome(self, trial: _Trial, pod: Pod) -> Pod:
        give_up = math.inf
        while True:
            now = self._clock.now()
            if failure := pod.start_failure(now):
                raise failure
            if pod.main.state == "terminated":
                return pod
            if pod.has_ended(now) or (not pod.initialized and now > trial.asked_time + _UNWANTED_SECONDS):
                raise ProviderError(Reason.PROVIDER_UNAVAILABLE, "a trial Pod ended before it had run")
            if pod.main.reason in ("CreateContainerError", "CreateContainerConfigError"):
                raise ProviderError(
                    Reason.PROVIDER_FAILED, f"spec.image: it cannot be run ({pod.waiting_for})"
                )
            if pod.main.state == "running" and now > (give_up := min(give_up, now + _LONGEST_RUN)):
                message = f"spec.image: the guest cannot run in it (no answer in {_LONGEST_RUN} s)"
                raise ProviderError(Reason.PROVIDER_FAILED, message)
            with suppress(ProviderError):
                await self._runtime.provide()
            trial.pod = pod = await self._pods.changed(pod, _RECHECK_SECONDS)

    def _read_image(self, pod: Pod) -> Answer:
        if pod.main.exit_code or not _USER.fullmatch(pod.main.message):
            said = printable(pod.main.message or pod.main.reason, 200)
            message = f"spec.image: the guest cannot run in it (exit code {pod.main.exit_code}: {said})"
            raise ProviderError(Reason.PROVIDER_FAILED, message)
        return Answer(_pinned(pod.image, pod.main.image_id), pod.main.message, self._clock.now())

    def _read_control(self, pod: Pod) -> Answer:
        if pod.main.exit_code:
            raise ProviderError(
                Reason.PROVIDER_FAILED,
                f"isolation cannot be shown, so nothing was run: {printable(pod.main.message, 200)}, even "
                f"from a Pod that is not a sandbox. Allow egress from Pods with {names.ROLE_LABEL}="
                f"{names.CONTROL}, or set kubernetes_isolation_target to an address that answers",
            )
        return Answer("", "", self._clock.now())

    async def _keep(self, key: str, answer: Answer) -> None:
        for each in filter(None, (answer.image, key)):
            self._answers.pop(each, None)
            self._answers[each] = answer
        self._answers = dict(list(self._answers.items())[-_MAX_ANSWERS:])
        await self._store()

    async def _store(self) -> None:
        async with self._saving:
            stored = {self._cluster: {key: astuple(answer) for key, answer in self._answers.items()}}
            with suppress(OSError):
                draft = self._path.with_suffix(".new")
                await asyncio.to_thread(write_durably, self._path, json.dumps(stored).encode(), draft=draft)


def _longest_use(pod: Pod, now: float) -> float:
    """For how much longer a server can be waiting for this trial."""
    if pod.has_ended(now) or pod.start_failure(now):
        return _READING_SECONDS
    return _LONGEST_RUN + _READING_SECONDS if pod.main.state == "running" else math.inf


def _pinned(asked: str, image_id: str) -> str:
    """An image that was loaded onto the nodes, and never pulled, has only an id; they know it by that too."""
    return asked if "@" in asked else image_id
