"""Sandkeeper as the Inspect AI sandbox type `sandkeeper`."""

import asyncio
import errno
import os
import shlex
import tomllib
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, cast, overload

import anyio
from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    is_dockerfile,
    sandboxenv,
)
from pydantic import BaseModel, ByteSize, ConfigDict

from sandkeeper import AsyncClient, AsyncSandbox, NetworkMode, SandboxOptions, errors
from sandkeeper.adapters.compose import Service, read_compose, read_compose_file
from sandkeeper.adapters.recipes import Recipe, built

CONFIG_FILE = "sandkeeper.toml"

_OWNER_LABEL = {"owner": "inspect"}
_POLLING_SECONDS = 0.2
_TTL_SECONDS = 24 * 3600
_LIFETIME: SandboxOptions = {"idle_timeout": 0, "ttl": _TTL_SECONDS}
_ERRNOS: dict[type[errors.SandkeeperError], int] = {
    errors.SandboxFileNotFoundError: errno.ENOENT,
    errors.FilePermissionDeniedError: errno.EACCES,
    errors.IsDirectoryError: errno.EISDIR,
    errors.NotDirectoryError: errno.ENOTDIR,
}


class SandkeeperConfig(BaseModel):
    """The SDK's sandbox options of the same names. Inspect logs the config, so it takes no secrets."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    provider: str | None = None
    image: str | None = None
    snapshot_id: str | None = None
    env: dict[str, str] = {}
    user: str | None = None
    sudo: bool | None = None
    workdir: str | None = None
    cpus: float | None = None
    memory_bytes: ByteSize | None = None
    max_processes: int | None = None
    disk_bytes: ByteSize | None = None
    gpu: str | None = None
    network: NetworkMode | None = None
    allowed_hosts: tuple[str, ...] | None = None
    idle_timeout: float | None = 0
    """Never, because a stop would end a sample's background processes while a model thinks."""
    ttl: float | None = _TTL_SECONDS
    """Bounds what an evaluation that was killed leaves behind."""

    def __hash__(self) -> int:
        """Inspect groups samples by their config, and a dict has no hash."""
        return hash((self.provider, self.image, self.snapshot_id, frozenset(self.env.items())))


@dataclass
class _Run:
    """What the tasks of one evaluation share: a client and, without SANDKEEPER_ADDRESS, a private server."""

    label: dict[str, str] = field(default_factory=lambda: {"inspect-run": uuid.uuid4().hex})
    tasks: int = 0
    resources: AsyncExitStack = field(default_factory=AsyncExitStack)
    _connecting: asyncio.Lock = field(default_factory=asyncio.Lock)
    client: AsyncClient | None = None
    _building: dict[Recipe, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))
    _built: dict[Recipe, SandboxOptions] = field(default_factory=dict)

    async def connect(self) -> AsyncClient:
        async with self._connecting:
            if self.client is None:
                shared = os.environ.get("SANDKEEPER_ADDRESS", "").strip()
                self.client = await self.resources.enter_async_context(
                    AsyncClient() if shared else AsyncClient.local()
                )
            return self.client

    async def build(self, recipe: Recipe) -> SandboxOptions:
        """Builds once for all the samples that have this recipe."""
        async with self._building[recipe]:
            if recipe not in self._built:
                building = built(
                    await self.connect(), recipe, provider=None, labels=_OWNER_LABEL | self.label
                )
                self._built[recipe] = await self.resources.enter_async_context(building)
            return self._built[recipe]


@sandboxenv(name="sandkeeper")
class SandkeeperEnvironment(SandboxEnvironment):
    _run: ClassVar[_Run | None] = None

    def __init__(self, sandbox: AsyncSandbox, address: str) -> None:
        super().__init__()
        self.sandbox = sandbox
        """The rest of the SDK: snapshots, ports, logs."""
        self._address = address

    @classmethod
    def config_files(cls) -> list[str]:
        return [CONFIG_FILE]

    @classmethod
    def is_docker_compatible(cls) -> bool:
        return True

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return SandkeeperConfig(**config)

    @classmethod
    def _current_run(cls) -> _Run:
        cls._run = cls._run or _Run()
        return cls._run

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        # A Compose file may need a sample's metadata, and so is read with the sample.
        if not (isinstance(config, ComposeConfig) or str(config).lower().endswith((".yaml", ".yml"))):
            await asyncio.to_thread(_read_service, config, {})
        cls._current_run().tasks += 1

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        service = await asyncio.to_thread(_read_service, config, metadata)
        run = cls._current_run()
        client = await run.connect()
        options = _LIFETIME | service.options
        if service.recipe:
            files = await run.build(service.recipe)
            options |= files | {"workdir": options.get("workdir") or files["workdir"]}
        sandbox = await client.create_sandbox(labels=_OWNER_LABEL | run.label, **options)
        try:
            await _start(sandbox, service)
        except BaseException as error:
            await client._connection.clean_up(sandbox.destroy(), error)
            raise
        return {service.name: cls(sandbox, client.address)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        with anyio.CancelScope(shield=True):
            for environment in environments.values():
                await environment.as_type(cls).sandbox.destroy()

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        run = cls._current_run()
        run.tasks -= 1
        if run.tasks > 0:
            return
        cls._run = None
        async with run.resources:
            if cleanup and run.client:
                await run.client.destroy_sandboxes(labels=run.label)

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        async with AsyncClient() as client:
            if id:
                await client.destroy_sandbox(id)
                return
            await client.destroy_sandboxes(labels=_OWNER_LABEL)
            for snapshot in await client.list_snapshots(labels=_OWNER_LABEL):
                await client.delete_snapshot(snapshot.snapshot_id)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        with _inspect_errors():
            result = await self.sandbox.exec(
                cmd, stdin=input, cwd=cwd, env=env, user=user, timeout=timeout, max_output_bytes=limit
            )
        if result.outcome == "timed_out":
            raise SandboxTimeoutError(
                f"The command {result.describe()}.", result.stdout + result.stderr, reason="command"
            )
        if result.outcome == "lost":
            raise SandboxUnavailableError(f"The command {result.describe()}.")
        if result.start_failure == "not_executable":
            raise PermissionError(result.start_error)
        code = 1 if result.exit_code is None else result.exit_code
        return ExecResult(result.ok, code, result.stdout, result.stderr or result.start_error)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with _inspect_errors(file):
            await self.sandbox.files.as_user(user).write(file, contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        with _inspect_errors(file):
            data = await self.sandbox.files.as_user(user).read_bytes(file, length=limit + 1)
        if len(data) > limit:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        command = ["sandkeeper", "--address", self._address, "shell", self.sandbox.id]
        return SandboxConnection(
            type="sandkeeper", command=shlex.join(command + (["--user", user] if user else []))
        )

    def default_polling_interval(self) -> float:
        return _POLLING_SECONDS


def _read_service(config: SandboxEnvironmentConfigType | None, metadata: Mapping[str, object]) -> Service:
    """What a sample needs, from any kind of config. It reads files."""
    variables = {
        f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}": str(value) for key, value in metadata.items()
    }
    if isinstance(config, str) and config.lower().endswith(".toml"):
        config = SandkeeperConfig(**tomllib.loads(Path(config).read_text("utf-8-sig")))
    if config is None or isinstance(config, SandkeeperConfig):
        return Service("default", cast(SandboxOptions, (config or SandkeeperConfig()).model_dump()))
    if isinstance(config, ComposeConfig):
        return read_compose(config.model_dump(exclude_unset=True, by_alias=True), Path.cwd(), variables)
    if isinstance(config, str) and config.lower().endswith((".yaml", ".yml")):
        return read_compose_file(Path(config).absolute(), variables)
    if is_dockerfile(config):
        # Inspect's Docker sandbox gives a Dockerfile no network either.
        dockerfile = Path(config).absolute()
        return Service("default", {"network": "none"}, Recipe(dockerfile.parent, dockerfile))
    raise ValueError(
        f"expected a SandkeeperConfig, a TOML file, a Dockerfile or a Compose file, not {config!r}"
    )


async def _start(sandbox: AsyncSandbox, service: Service) -> None:
    if service.command:
        result = (await sandbox.spawn(service.command, daemon=True)).info.result
        if result and result.outcome == "failed_to_start":
            raise RuntimeError(f"the command of {service.name} did not start: {result.start_error}")
    if readiness := service.readiness:
        give_up = anyio.current_time() + readiness.patience
        while not (check := await sandbox.exec(readiness.argv, timeout=readiness.timeout)).ok:
            if anyio.current_time() > give_up:
                said = check.output[-500:]
                raise RuntimeError(f"the healthcheck of {service.name} {check.describe()}: {said!r}")
            await anyio.sleep(_POLLING_SECONDS)


@contextmanager
def _inspect_errors(file: str | None = None) -> Iterator[None]:
    """Inspect shows these kinds to the model as tool errors; any other ends the sample."""
    try:
        yield
    except (errors.UserUnsupportedError, errors.UserNotFoundError) as error:
        raise SandboxUserUnsupportedError(str(error)) from error
    except errors.DeadlineExceededError as error:
        raise SandboxTimeoutError(str(error), reason="no_response") from error
    except (errors.UnavailableError, errors.InstanceChangedError, errors.SandboxNotFoundError) as error:
        raise SandboxUnavailableError(str(error)) from error
    except errors.SandkeeperError as error:
        if number := _ERRNOS.get(type(error)):
            raise OSError(number, os.strerror(number), file) from error
        raise
