"""A named, persistent bash."""

from contextlib import suppress

from sandkeeper._wire.decoding import decode
from sandkeeper.aio.code import AsyncCodeRunner
from sandkeeper.aio.commands import AsyncCommandRunner
from sandkeeper.aio.target import Target
from sandkeeper.errors import SandboxNotFoundError, SessionNotFoundError
from sandkeeper.records import SessionInfo
from sandkeeper.v1 import session_service_pb2 as pb


class AsyncSession(AsyncCommandRunner, AsyncCodeRunner):
    """A shell with a directory, variables and jobs of its own. Its scripts run one at a time."""

    def __init__(self, target: Target, record: pb.Session) -> None:
        super().__init__(target, record.session_id)
        self.id = record.session_id
        self.info = decode(SessionInfo, record)

    def __repr__(self) -> str:
        return f"<Session {self.id}>"

    async def delete(self) -> None:
        """Kills the session's commands and jobs, and ends its shell. Repeating it is no error."""
        await delete_session(self._target, self.id)


async def delete_session(target: Target, session_id: str) -> None:
    request = pb.DeleteSessionRequest(sandbox_id=target.sandbox_id, session_id=session_id)
    with suppress(SessionNotFoundError, SandboxNotFoundError):
        await target.connection.call(target.connection.sessions.DeleteSession, request)
