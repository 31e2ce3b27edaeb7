"""The options that a server from the first release would ignore without an error.

Protobuf skips the fields that it does not know. Such a server would start a sandbox without its mounts, or
run a grader in the agent's own shell, and report success.
"""

from sandkeeper.v1 import file_service_pb2 as files
from sandkeeper.v1 import sandbox_service_pb2 as sandboxes
from sandkeeper.v1 import session_service_pb2 as sessions
from sandkeeper.v1.server_info_pb2 import GetServerInfoResponse


def is_first_release(server: GetServerInfoResponse) -> bool:
    """Every later one reports this limit."""
    return not server.limits.max_mounts


def newer_options(request: object) -> list[str]:
    """Those that `request` uses."""
    used = {"no_wake": getattr(request, "no_wake", False)}
    if isinstance(request, sandboxes.CreateSandboxRequest | sandboxes.RunOnceRequest):
        spec = request.spec
        used |= {"mounts": spec.mounts, "credentials": spec.credentials, "sudo": spec.sudo}
    if isinstance(request, sandboxes.RunOnceRequest | sessions.ExecRequest | sessions.StreamExecRequest):
        used["clean_env"] = request.command.clean_env
    elif isinstance(request, sessions.StartCommandRequest):
        used |= {"clean_env": request.command.clean_env, "service": request.service}
    elif isinstance(request, sandboxes.UpdateSandboxRequest):
        used["credentials"] = request.credentials
    elif isinstance(request, files.ListDirectoryRequest):
        used["depth"] = request.depth > 1
    return [name for name, value in used.items() if value]
