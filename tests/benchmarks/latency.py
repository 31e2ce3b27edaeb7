"""One caller on a quiet server."""

from sandkeeper.v1 import session_service_pb2
from tests.benchmarks import baselines
from tests.benchmarks.measuring import Row, empty_call, interleaved, running_server, timed


def echo(box):
    request = session_service_pb2.ExecRequest(sandbox_id=box.id, command={"script": "echo hi"})

    def run():
        assert box.server.sessions.Exec(request).stdout.text == "hi\n"

    return lambda: timed(run)


def commands():
    with running_server() as server:
        ours = echo(server.create())
        beside_empty, empty = interleaved(100, ours, empty_call(server), batch=20)
        with baselines.swe_rex_session() as swe_rex:
            beside_theirs, theirs = interleaved(10, ours, swe_rex, batch=10)
    yield Row("Exec of `echo hi`", beside_empty, "an empty call", empty, 2.5)
    yield Row("Exec of `echo hi`", beside_theirs, "a SWE-ReX session", theirs, 1 / 40)
