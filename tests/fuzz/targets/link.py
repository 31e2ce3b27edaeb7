"""What a guest that has been taken over can send: frames, replies, and the records of its outbox and log."""

import asyncio
import importlib
import pkgutil
from typing import get_args

from sandkeeper_guest import frames, protocol
from sandkeeper_guest.protocol import cells as cell_format
from sandkeeper_guest.protocol.op import Op
from sandkeeper_guest.protocol.supervision import GetStatus
from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import Reason, SandkeeperError
from sandkeeper_server.link import cells, reports
from sandkeeper_server.link.link import Link
from sandkeeper_server.link.replies import LinkLost, Message, parse_reply
from tests.fuzz.pieces import Peer, cut

_MODULES = [
    importlib.import_module(module.name)
    for module in pkgutil.iter_modules(protocol.__path__, f"{protocol.__name__}.")
]
OPS = {
    op.op_name.encode(): op
    for module in _MODULES
    for op in vars(module).values()
    if isinstance(op, type) and issubclass(op, Op) and getattr(op, "op_name", "")
    if get_args(vars(op)["__orig_bases__"][0]) != (None,)
}
_COMMAND = (
    b'{"id":"c","session_id":"s","instance_id":"i","summary":"","create_time":1.0,"running":false,'
    b'"result":{"outcome":"EXITED","exit_code":0,"duration":1.5},"output_bytes":0}'
)
_ROW = b'["/a",33188,1,2,3,4,""]'
# The first line picks the reader. Each other is a frame, `KIND STREAM HEADER BODY`, or raw bytes after a `!`.
SEEDS = [
    b'link\n1 0 {"protocol":1,"features":["a"]}\n3 1 {"a":[1]} data\n9 1\n3 2\n4 1 {}',
    b'link\n1 0 {"protocol":1}\n7 1 {"bytes":5}\n'
    b'5 1 {"reason":"DISK_FULL","message":"m","metadata":{"a":"b"}}',
    b'records\n3 0 {"position":5,"kind":"main_exited","time":1,"instance_id":"i","trace_id":"t","data":{}}',
    b'records\n3 0 {"position":9,"time":1,"source":"main","stream":"stdout","command_id":""} a\r;b\xff;',
    b'command.list\n4 1 {"commands":[%s],"after":0}' % _COMMAND,
    b'file.list\n4 1 {} [[%s],""]' % _ROW,
    b"cell\n!" + cell_format.encode(cell_format.STDOUT, "text"),
    b"cell\n!" + cell_format.encode(cell_format.VALUE, "image/png", cell_format.BASE64, "aGk="),
]
TOKENS = [*OPS, b"\\ud800", b"\\u0000", b"1e999", b"NaN", b"-1", b"true", b"null", b"9" * 20, b"[" * 500]
_loop = asyncio.new_event_loop()


def check(data):
    reader, *lines = data.split(b"\n")
    sent = b"".join(line[1:] if line.startswith(b"!") else _frame(*line.split(b" ", 3)) for line in lines)
    decoded = _decoded([sent])
    assert _decoded(cut(sent)) == decoded
    if reader == b"link":
        return _loop.run_until_complete(_call(sent))
    if reader == b"records":
        return _records(sent)
    if reader == b"cell":
        outputs = _outputs([sent])
        assert _outputs(cut(sent)) == outputs
        return any(output and output.size for output, _ in outputs)
    return bool(reader in OPS and decoded) and _reply(OPS[reader], frames.Frame(*decoded[0]))


def _frame(kind, stream=b"", header=b"", body=b""):
    body = body.replace(b";", b"\n")
    numbers = (sum(stream[-1:]) % 16, len(header), len(body))
    return bytes([sum(kind[-1:]) % 16]) + b"".join(number.to_bytes(4) for number in numbers) + header + body


def _decoded(pieces):
    decoder = frames.Decoder(1000)
    try:
        found = [frame for piece in pieces for frame in decoder.feed(piece)]
    except frames.ProtocolError:
        return None
    return [(frame.kind, frame.stream, frame.encoded_header, frame.body) for frame in found]


async def _call(sent):
    link = Link(Peer([sent]))
    try:
        with link.open(GetStatus(), Deadline.after(10)) as stream:
            await stream.send(None, b"to be credited")
            await stream.end()
    except SandkeeperError as error:
        assert error.reason not in (Reason.UNAUTHENTICATED, Reason.SANDBOX_NOT_FOUND)
        assert "".join((error.message, *error.metadata, *error.metadata.values())).isprintable()
        return not isinstance(error, LinkLost)
    finally:
        await link.close()
        # The link would take a fault in its own reader for a broken connection.
        assert not _faults, _faults.pop()
    return True


_faults = []
_loop.set_exception_handler(lambda _, context: _faults.append(context))


def _records(batch):
    found = False
    for read in (reports.notices, reports.log_entries):
        try:
            positions = [record.position for record in read(batch, 1)]
        except LinkLost:
            continue
        assert positions == sorted(set(positions))
        assert all(1 < position < 2**63 for position in positions)
        found |= bool(positions)
    return found


def _outputs(pieces):
    splitter, outputs = cell_format.Splitter(), []
    for piece in pieces:
        outputs += [(cells.parse(record), end) for record, end in splitter.feed(piece)]
    return outputs


def _reply(op, frame):
    try:
        reply = parse_reply(op, Message(frame.header(), frame.body))
    except (LinkLost, frames.ProtocolError):
        return False
    frames.encode(frames.END, 1, {"reply": reply})  # It refuses numbers that are not finite.
    return True
