"""Creating, showing, changing and ending sandboxes."""

import shlex
from collections.abc import Callable, Sequence
from typing import Annotated, cast

import typer
from typer import Argument, Option

from sandkeeper import (
    Client,
    HealthCheck,
    IdleAction,
    NetworkMode,
    RestartPolicy,
    Sandbox,
    SandboxChanges,
    SandboxInfo,
    SandboxOptions,
    SandboxState,
    errors,
)
from sandkeeper.cli import display, values
from sandkeeper.cli.parameters import (
    Json,
    Labels,
    NoWait,
    Quiet,
    SandboxId,
    SandboxIds,
    Secrets,
    Selector,
    connect,
    duration_option,
)
from sandkeeper.cli.spec_options import AllowedHosts, Credentials, IdleTimeout, NetworkOption, Ttl, with_spec

Port = Annotated[int, Argument(help="A port on the sandbox's loopback.")]

_COLUMNS: display.Columns[SandboxInfo] = {
    "SANDBOX": lambda info: info.sandbox_id,
    "STATE": lambda info: info.state,
    "PROVIDER": lambda info: info.spec.provider,
    "IMAGE": lambda info: info.spec.image,
    "CREATED": lambda info: display.when(info.create_time),
    "LAST USED": lambda info: display.when(info.last_activity_time),
    "LABELS": lambda info: display.pairs(info.labels),
}


@with_spec
def create(
    spec: SandboxOptions,
    ctx: typer.Context,
    name: Annotated[str | None, Argument(help="The sandbox's id; one is generated without it.")] = None,
    label: Labels = None,
    main_command: Annotated[str | None, Option(help="A shell command to run at every start.")] = None,
    port: Annotated[int | None, Option("--port", "-p", help="Expose this port.")] = None,
    health_path: Annotated[
        str | None, Option(help="Healthy when a GET of this path on --port works.")
    ] = None,
    health_port: Annotated[int | None, Option(help="Healthy when this port accepts connections.")] = None,
    health_command: Annotated[str | None, Option(help="Healthy when this shell command succeeds.")] = None,
    restart: Annotated[str | None, Option(metavar="POLICY", help="never, on-failure or always.")] = None,
    idle_action: Annotated[str | None, Option(metavar="ACTION", help="When idle: stop or destroy.")] = None,
    no_wait: NoWait = False,
    as_json: Json = False,
) -> None:
    """Create a sandbox and print its id."""
    spec["main_command"], spec["port"] = main_command, port
    spec["restart_policy"] = cast(RestartPolicy | None, restart)
    spec["idle_action"] = cast(IdleAction | None, idle_action)
    if health_path or health_port or health_command:
        command = ("/bin/sh", "-c", health_command) if health_command else ()
        spec["health_check"] = HealthCheck(http_path=health_path, tcp_port=health_port, command=command)
    box = connect(ctx).create_sandbox(name, labels=values.labels(label), wait=not no_wait, **spec)
    if as_json:
        display.print_json(box.info)
    else:
        display.say(box.id)


def ls(
    ctx: typer.Context,
    label: Selector = None,
    state: Annotated[list[str] | None, Option(help="Only those in this state, as in running.")] = None,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """List sandboxes."""
    states = cast(list[SandboxState], values.words(state))
    boxes = connect(ctx).list_sandboxes(labels=values.labels(label), states=states)
    display.print_list((box.info for box in boxes), _COLUMNS, as_json=as_json, quiet=quiet)


def get(ctx: typer.Context, sandbox: SandboxId, as_json: Json = False) -> None:
    """Show one sandbox."""
    info = connect(ctx).get_sandbox(sandbox).info
    if as_json:
        display.print_json(info)
        return
    spec, resources = info.spec, info.spec.resources
    facts = {
        "Sandbox": info.sandbox_id,
        "State": info.state + (f" ({info.state_reason})" if info.state_reason else ""),
        "Message": info.state_message,
        "Provider": spec.provider,
        "Image": spec.image,
        "Snapshot": spec.snapshot_id,
        "Mounts": " ".join(
            f"{each.volume_id or each.host_path}:{each.path}"
            f"{':ro' * each.read_only}{':allow-full' * each.allow_full}"
            for each in spec.mounts
        ),
        "Sudo": spec.sudo and "on",
        "Labels": display.pairs(info.labels),
        "Main command": shlex.join(spec.main_command),
        "Last exit": info.last_exit and info.last_exit.describe(),
        "Restarts": info.restart_count,
        "Network": " ".join((spec.network.mode, *spec.network.allowed_hosts)),
        "Credentials": ", ".join(f"{each.host} ({each.header})" for each in spec.credentials),
        **{f"Port {exposed.port}": exposed.url for exposed in info.ports},
        "CPUs": resources.cpus,
        "Memory": resources.memory_bytes and display.size(resources.memory_bytes),
        "Processes": resources.max_processes,
        "Disk": resources.disk_bytes and display.size(resources.disk_bytes),
        "GPU": resources.gpu,
        "When idle": spec.idle_timeout and f"{spec.idle_action} after {display.span(spec.idle_timeout)}",
        "Created": display.when(info.create_time),
        "Created by": info.created_by,
        "Last used": display.when(info.last_activity_time),
        "Expires": display.when(info.expire_time),
        "Files expire": display.when(info.files_expire_time),
    }
    print(display.aligned([(f"{name}:", fact) for name, fact in facts.items() if fact]))


def update(
    ctx: typer.Context,
    sandbox: SandboxId,
    label: Labels = None,
    remove_label: Annotated[list[str] | None, Option(metavar="KEY", help="Remove a label.")] = None,
    secret: Secrets = None,
    network: NetworkOption = None,
    allow_host: AllowedHosts = None,
    credential: Credentials = None,
    no_credentials: Annotated[bool, Option("--no-credentials", help="Remove all its credentials.")] = False,
    idle_timeout: IdleTimeout = None,
    ttl: Ttl = None,
) -> None:
    """Change a sandbox. Labels are merged; secrets, credentials and hosts replace all the earlier ones."""
    box = connect(ctx).get_sandbox(sandbox)
    changes = SandboxChanges()
    if label or remove_label:
        merged = box.info.labels | values.labels(label)
        changes["labels"] = {key: value for key, value in merged.items() if key not in (remove_label or ())}
    if secret:
        changes["secret_env"] = values.variables(secret)
    if credential and no_credentials:
        raise typer.BadParameter("give --credential or --no-credentials, not both")
    if credential or no_credentials:
        changes["credentials"] = values.credentials(credential)
    if network or allow_host:
        changes["network"] = cast(NetworkMode | None, network)
        changes["allowed_hosts"] = values.words(allow_host)
    if idle_timeout is not None:
        changes["idle_timeout"] = idle_timeout
    if ttl is not None:
        changes["ttl"] = ttl
    if not changes:
        raise typer.BadParameter("say what to change")
    box.update(**changes)
    display.say(box.id)


def start(
    ctx: typer.Context,
    sandboxes: SandboxIds = None,
    label: Selector = None,
    no_wait: NoWait = False,
    allow_rollback: Annotated[
        bool, Option("--allow-rollback", help="Accept older files if the latest are lost.")
    ] = False,
) -> None:
    """Wake stopped sandboxes ahead of need."""
    _for_each(
        connect(ctx), sandboxes, label, lambda box: box.start(wait=not no_wait, allow_rollback=allow_rollback)
    )


def stop(
    ctx: typer.Context,
    sandboxes: SandboxIds = None,
    label: Selector = None,
    grace_period: Annotated[float | None, duration_option(help="The time from SIGTERM to SIGKILL.")] = None,
) -> None:
    """End the processes of sandboxes, and keep their files."""
    _for_each(connect(ctx), sandboxes, label, lambda box: box.stop(grace_period=grace_period))


def rm(
    ctx: typer.Context,
    sandboxes: SandboxIds = None,
    label: Selector = None,
    force: Annotated[bool, Option("--force", "-f", help="Ignore ids that do not exist.")] = False,
) -> None:
    """Destroy sandboxes and their files."""
    _for_each(connect(ctx), sandboxes, label, Sandbox.destroy, missing_ok=force)


def health(ctx: typer.Context, sandbox: SandboxId, as_json: Json = False) -> None:
    """Check a sandbox's health now. The exit code is 1 if it is not healthy."""
    found = connect(ctx).get_sandbox(sandbox).check_health()
    if as_json:
        display.print_json(found)
    else:
        display.say(("healthy" if found.healthy else "unhealthy") + (found.detail and f": {found.detail}"))
    raise typer.Exit(0 if found.healthy else 1)


def expose(ctx: typer.Context, sandbox: SandboxId, port: Port) -> None:
    """Give a port a URL, and print it."""
    display.say(connect(ctx).get_sandbox(sandbox).expose_port(port))


def unexpose(ctx: typer.Context, sandbox: SandboxId, port: Port) -> None:
    """Withdraw a port's URL."""
    connect(ctx).get_sandbox(sandbox).unexpose_port(port)


def wait_for_port(
    ctx: typer.Context,
    sandbox: SandboxId,
    port: Port,
    path: Annotated[str | None, Option(help="Wait until a GET of this path has a status below 400.")] = None,
    command: Annotated[str | None, Option(metavar="ID", help="Fail at once if this command ends.")] = None,
    timeout: Annotated[float | None, duration_option("--timeout", help="Give up after this; 1m.")] = None,
) -> None:
    """Wait until a port accepts connections."""
    box = connect(ctx).get_sandbox(sandbox)
    seconds = 60 if timeout is None else timeout
    box.wait_for_port(port, http_path=path, command_id=command, timeout=seconds or None)


def _for_each(
    client: Client,
    ids: list[str] | None,
    selector: list[str] | None,
    act: Callable[[Sandbox], object],
    *,
    missing_ok: bool = False,
) -> None:
    """Goes on with the other sandboxes when one fails."""
    if bool(ids) == bool(selector):
        raise typer.BadParameter("give either sandbox ids or --label")
    chosen: Sequence[str | Sandbox] = ids or client.list_sandboxes(labels=values.labels(selector))
    failed = False
    for choice in chosen:
        try:
            box = client.get_sandbox(choice) if isinstance(choice, str) else choice
            act(box)
            display.say(box.id)
        except (errors.ConnectionFailedError, errors.UnauthenticatedError):
            raise
        except errors.SandkeeperError as error:
            if not (missing_ok and isinstance(error, errors.SandboxNotFoundError)):
                display.complain(error)
                failed = True
    raise typer.Exit(int(failed))
