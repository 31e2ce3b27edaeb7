"""One health check, by HTTP path, TCP port or command. Each probe returns what is wrong, or nothing."""

from __future__ import annotations

import _signal as signal
import _socket
import errno
import os

from sandkeeper_guest.runtime import loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandkeeper_guest.config import Config
    from sandkeeper_guest.runtime.processes import Processes

_MAX_STATUS_LINE = 1024
_MAX_OUTPUT = 512


async def probe(config: Config, processes: Processes) -> str:
    check = config.health_check
    assert check is not None
    port = check["tcp_port"] or config.port or 0
    path = check["http_path"]
    subject = "the command" if check["command"] else f"GET {path} on port {port}" if path else f"port {port}"
    try:
        with loop.timeout(check["timeout"]):
            if check["command"]:
                problem = await _run(check["command"], config, processes)
            else:
                problem = await try_port(port, path)
    except TimeoutError:
        problem = f"no answer within {check['timeout']:g} s"
    except OSError as error:
        problem = error.strerror or "failed"
    return problem and f"{subject}: {problem}"


async def try_port(port: int, path: str | None) -> str:
    """What is wrong with the answer, or nothing. Raises `OSError` if the connection fails."""
    try:
        fd = await _connect(_socket.AF_INET, "127.0.0.1", port)
    except OSError as refusal:
        try:
            fd = await _connect(_socket.AF_INET6, "::1", port)
        except OSError:
            raise refusal from None
    try:
        return await _get(fd, port, path) if path else ""
    finally:
        loop.close(fd)


async def _connect(family: int, host: str, port: int) -> int:
    connection = _socket.socket(family, _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK)
    try:
        # As bytes, the host needs no IDNA codec.
        failure = connection.connect_ex((host.encode(), port))
        if failure == errno.EINPROGRESS:
            await loop.writable(connection.fileno())
            failure = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_ERROR)
        # With no listener, a socket that happens to get the port as its own connects to itself.
        if not failure and connection.getsockname()[1] == port:
            failure = errno.ECONNREFUSED
        if failure:
            raise OSError(failure, os.strerror(failure))
        return connection.detach()
    finally:
        connection.close()


async def _get(fd: int, port: int, path: str) -> str:
    """As in Kubernetes, any status from 200 to 399 passes."""
    target = "".join(chr(byte) if 32 < byte < 127 else f"%{byte:02X}" for byte in path.encode())
    request = (
        f"GET /{target.removeprefix('/')} HTTP/1.1\r\nHost: localhost:{port}\r\nConnection: close\r\n\r\n"
    )
    await loop.write(fd, request.encode())
    answer = b""
    while b"\n" not in answer and len(answer) < _MAX_STATUS_LINE and (more := await loop.read(fd, 65536)):
        answer += more
    words = answer[:_MAX_STATUS_LINE].split(None, 2)
    if len(words) < 2 or not words[0].startswith(b"HTTP/") or not words[1].isdigit():
        return "the answer is not HTTP"
    return "" if 200 <= int(words[1]) < 400 else f"status {int(words[1])}"


async def _run(argv: tuple[str, ...], config: Config, processes: Processes) -> str:
    source, sink = os.pipe()
    output = b""

    def collect() -> None:
        nonlocal output
        try:
            data = os.read(source, 65536)
        except BlockingIOError:
            return
        output = (output + data)[-_MAX_OUTPUT:]
        if not data:
            loop.forget(source)

    try:
        try:
            env = config.environment(config.user) | config.live_env
            process = processes.spawn(
                argv, env=env, cwd=config.workdir, user=config.user, fds={1: sink, 2: sink}
            )
        finally:
            os.close(sink)
        try:
            os.set_blocking(source, False)
            loop.on_readable(source, collect)
            failure = await process.started
            code = await process.exited
            collect()
        finally:
            process.signal_group(signal.SIGKILL)
    finally:
        loop.close(source)
    if failure:
        return f"did not start ({failure})"
    # Only a whole line is quoted: a cut one could end in half a secret, which would escape redaction.
    lines = output.strip().splitlines()[len(output) == _MAX_OUTPUT :]
    last_words = f": {lines[-1].decode(errors='replace')}" if lines else ""
    last_words = last_words.replace("\0", "\ufffd")  # The server refuses a status that has a NUL.
    return "" if code == 0 else f"exit code {128 - code if code < 0 else code}{last_words}"
