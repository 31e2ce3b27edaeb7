"""Output that is resumed from its offset, and input that is sent again at its own."""

from sandkeeper.v1.command_pb2 import COMMAND_OUTCOME_EXITED
from tests.faults.caller import is_final
from tests.faults.history import content_of

_MOST_LINES = 30_000
_MOST_INPUT = 1 << 20
_PIECES = 4


def stream_command(client):
    lines = int(_MOST_LINES ** client.rng.random())
    script = f"for _ in {{1..{_PIECES}}}; do seq {lines}; sleep 0.03; done"
    request = {"sandbox_id": client.any_sandbox(), **client.traced(script)}
    _follow(client, "StreamExec", request, _numbers(lines) * _PIECES)


def stream_code(client):
    lines, command_id = int(_MOST_LINES ** client.rng.random()), client.new_id("cell")
    code = (
        f"import time\nwith open('runs', 'a') as runs: print({command_id!r}, file=runs)\n"
        f"for _ in range({_PIECES}):\n"
        f"    print('\\n'.join(map(str, range(1, {lines + 1}))), flush=True); time.sleep(0.03)"
    )
    request = {"sandbox_id": client.any_sandbox(), "command_id": command_id, "code": code}
    _follow(client, "StreamCode", request, _numbers(lines) * _PIECES)


def _numbers(count):
    return "".join(f"{number}\n" for number in range(1, count + 1)).encode()


def stream_input(client):
    """Through `cat`, so the output shows each byte that was lost or taken twice."""
    start = {"sandbox_id": client.any_sandbox(), **client.traced("timeout 120 cat")}
    command = {name: start[name] for name in ("sandbox_id", "command_id")}
    content = content_of(start["command_id"], int(_MOST_INPUT ** client.rng.random()))
    client.require("StartCommand", open_stdin=True, **start)
    size = len(content) // _PIECES + 1
    for offset in range(0, len(content), size):
        piece = {"offset": offset, "data": content[offset : offset + size]}
        if client.caller.insist(
            "WriteStdin", close=offset + size >= len(content), **command, **piece
        ).failure:
            break
    _follow(client, "StreamCommand", command, content)


def _follow(client, method, request, expected):
    """A command that did not end by itself has written only the beginning."""
    received, position, result = b"", {}, None
    for budget in client.caller.budgets(f"following {request}"):
        call = client.caller.once(method, budget, **request, **position)
        for message in call.response:
            match message.WhichOneof("message"):
                case "started":
                    position["if_instance_id"] = message.started.instance_id
                case "output" if method == "StreamCode":
                    received += message.output.stdout.encode()
                    position["offset"] = message.next_offset
                case "output":
                    received += message.output.data
                    position["offset"] = message.output.next_offset
                case "result":
                    result = message.result
                case "end":
                    result = message.end.result
        if is_final(call):
            break
    if call.failure is None and result is None:
        client.note(f"the end of the stream of {request['command_id']}", b"a result", b"")
    is_whole = result is not None and result.outcome == COMMAND_OUTCOME_EXITED and result.exit_code == 0
    client.note(
        f"the stream of {request['command_id']}", expected[: None if is_whole else len(received)], received
    )
