"""GetServerInfo."""

from collections.abc import Mapping
from importlib.metadata import version

from sandkeeper.v1 import server_info_pb2 as pb
from sandkeeper_guest.protocol import limits
from sandkeeper_server.api import fields
from sandkeeper_server.api.mounts import MAX_MOUNTS
from sandkeeper_server.api.rpc import Call
from sandkeeper_server.api.specs import network_mode
from sandkeeper_server.builds import context, dockerfile
from sandkeeper_server.lifecycle.requests.forking import MAX_FORKS
from sandkeeper_server.providers.contract import Capabilities, SandboxProvider

_LIMITS = pb.ServerLimits(
    max_request_bytes=fields.MAX_REQUEST_BYTES,
    max_script_bytes=limits.MAX_SCRIPT_BYTES,
    max_argv_bytes=limits.MAX_ARGV_BYTES,
    max_output_bytes=limits.MAX_OUTPUT_BYTES,
    spool_bytes=limits.SPOOL_BYTES,
    max_sessions=limits.MAX_SESSIONS,
    max_queued_commands=limits.MAX_QUEUED_COMMANDS,
    max_running_commands=limits.MAX_ACTIVE_COMMANDS,
    max_services=limits.MAX_SERVICES,
    max_service_bytes=limits.MAX_SERVICE_BYTES,
    max_env_bytes=fields.MAX_ENV_BYTES,
    max_labels=fields.MAX_LABELS,
    max_forks=MAX_FORKS,
    max_mounts=MAX_MOUNTS,
    max_dockerfile_bytes=dockerfile.MAX_DOCKERFILE_BYTES,
    max_build_context_entries=context.MAX_ENTRIES,
    max_edits=limits.MAX_EDITS,
    max_edit_file_bytes=limits.MAX_EDIT_FILE_BYTES,
    max_pattern_bytes=limits.MAX_PATTERN_BYTES,
)


class ServerInfoServicer:
    def __init__(
        self, providers: Mapping[str, SandboxProvider], default_provider: str, max_build_context_bytes: int
    ) -> None:
        self._info = pb.GetServerInfoResponse(version=version("sandkeeper"), limits=_LIMITS)
        self._info.limits.max_build_context_bytes = max_build_context_bytes
        for name in sorted(providers, key=lambda name: (name != default_provider, name)):
            capabilities = _capabilities(providers[name].capabilities)
            self._info.providers.add(
                name=name, capabilities=capabilities, is_default=name == default_provider
            )

    async def get_server_info(self, request: pb.GetServerInfoRequest, call: Call) -> pb.GetServerInfoResponse:
        info = pb.GetServerInfoResponse(read_only=call.identity.read_only)
        info.MergeFrom(self._info)
        return info


def _capabilities(can: Capabilities) -> pb.ProviderCapabilities:
    public = {name: getattr(can, name) for name in pb.ProviderCapabilities.DESCRIPTOR.fields_by_name}
    public["network_modes"] = sorted(map(network_mode, can.network_modes))
    return pb.ProviderCapabilities(**public)
