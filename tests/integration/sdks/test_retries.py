"""One table of faults, for every SDK against a real server.

A row names the work (`works.py`), the moment and the fault (`faults.py`), and the outcome that docs/python.md
promises under "Deadlines, retries and errors". `drivers.py` says how an SDK takes part.
"""

import copy
from contextlib import ExitStack, closing

import pytest

import sandkeeper
from tests.conftest import scratch_directory
from tests.harness.relay import Relay
from tests.harness.server import Server
from tests.integration.sdks import faults
from tests.integration.sdks.drivers import DRIVERS, Driver
from tests.integration.sdks.faults import (
    after_a_part,
    before_answer,
    before_result,
    cut,
    cut_for_good,
    cut_unnoticed,
    cut_until_killed,
    from_the_start,
    in_answer,
    in_final_answer,
    in_request,
    overloaded_for_a_while,
    overloaded_for_good,
    rate_limited,
    sandbox_full,
    sandbox_restarts,
    server_is_killed,
    server_is_stopped,
    while_idle,
)
from tests.integration.sdks.works import (
    Cell,
    Command,
    CommandWithInput,
    Download,
    DownloadIntoPipe,
    Events,
    LargeCommand,
    Logs,
    Move,
    Outcome,
    Read,
    StartedCommand,
    Upload,
    Watch,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

DEADLINE = 5
"""A job must meet its fault within it, though a busy host stalls a process for seconds."""

WHOLE = Outcome()
CANCELLED = Outcome(command="cancelled")


def fails_after_effect(reason):
    return Outcome(reason)


def fails_with_no_effect(reason):
    return Outcome(reason, took_effect=False)


LOST, LOST_AFTER_EFFECT = fails_with_no_effect("CONNECTION_FAILED"), fails_after_effect("CONNECTION_FAILED")
EVERY_STREAM = [
    Command("stream"),
    StartedCommand("follow"),
    Cell("stream_code"),
    Logs("logs"),
    Events(),
    Watch("watch"),
]

TABLE = [
    # A command runs once, and its output goes on at the same byte.
    (Command("exec"), in_request, cut, WHOLE),
    (Command("exec"), before_answer, cut_unnoticed, WHOLE),
    (Command("exec"), in_answer, cut_unnoticed, WHOLE),
    (Command("stream"), in_answer, cut_unnoticed, WHOLE),
    (Command("stream"), before_result, cut, WHOLE),
    (CommandWithInput("exec"), in_request, cut_unnoticed, WHOLE),
    (CommandWithInput("exec"), before_answer, cut_unnoticed, WHOLE),
    (Command("spawn"), in_request, cut, WHOLE),
    (Command("spawn"), before_answer, cut, WHOLE),
    (Command("spawn"), in_answer, cut, WHOLE),
    (Cell("run_code"), before_answer, cut_unnoticed, WHOLE),
    (Cell("run_code"), in_final_answer, cut, WHOLE),
    (Cell("stream_code"), in_answer, cut_unnoticed, WHOLE),
    # A server that sees its caller go kills the command. The retry learns that, and does not run it again.
    (Command("exec"), before_answer, cut_until_killed, CANCELLED),
    (Command("stream"), in_answer, cut_until_killed, CANCELLED),
    # Streams go on with no gap or repeat.
    (StartedCommand("follow"), in_answer, cut, WHOLE),
    (StartedCommand("follow"), before_result, cut, WHOLE),
    (Logs("logs"), in_answer, cut, WHOLE),
    (Logs("logs"), while_idle, cut, WHOLE),
    (Events(), in_answer, cut, WHOLE),
    (Events(retry_for=0), while_idle, cut, WHOLE),
    (Watch("watch"), while_idle, cut, WHOLE),
    # A download begins again, unless the caller already has a part of it.
    (Read("read"), in_request, cut, WHOLE),
    (Read("read"), in_answer, cut, WHOLE),
    (Read("read_stream"), after_a_part, cut, LOST),
    (DownloadIntoPipe(), after_a_part, cut, LOST),
    (Download(), in_answer, cut, WHOLE),
    (Download(directory=True), in_answer, cut, WHOLE),
    # An upload begins again, unless its source cannot be read twice.
    (Upload("write", marked="path"), in_request, cut, WHOLE),
    (Upload("write"), in_request, cut, WHOLE),
    (Upload("write", marked="path"), before_answer, cut, WHOLE),
    (Upload("upload"), in_request, cut, WHOLE),
    (Upload("upload", directory=True), in_request, cut, WHOLE),
    (Upload("upload", directory=True, marked="path"), before_answer, cut, WHOLE),
    (Upload("write_stream", marked="path"), in_request, cut, LOST),
    (Upload("write_stream"), in_request, cut, LOST),
    (Upload("write_stream", marked="path"), before_answer, cut, LOST_AFTER_EFFECT),
    # A call that is not safe to repeat is not repeated.
    (Move(), in_request, cut, LOST),
    (Move(), before_answer, cut, LOST_AFTER_EFFECT),
    # Commands and streams outlive the server.
    (EVERY_STREAM, while_idle, server_is_killed, WHOLE),
    (EVERY_STREAM, while_idle, server_is_stopped, WHOLE),
    # Once the sandbox has restarted, the client cannot know whether its command ran, and says so.
    (Command("exec"), in_request, sandbox_restarts, fails_with_no_effect("INSTANCE_CHANGED")),
    (Command("exec"), before_answer, sandbox_restarts, fails_after_effect("INSTANCE_CHANGED")),
    (Command("stream"), in_answer, sandbox_restarts, fails_after_effect("INSTANCE_CHANGED")),
    (Command("spawn"), before_answer, sandbox_restarts, fails_after_effect("INSTANCE_CHANGED")),
    (Events(), in_answer, sandbox_restarts, WHOLE),
    # A refused call has not begun, so it is sent again.
    (LargeCommand("exec"), sandbox_full, overloaded_for_a_while, WHOLE),
    (CommandWithInput("exec"), sandbox_full, overloaded_for_good, WHOLE),
    (
        LargeCommand("exec", retry_for=0),
        sandbox_full,
        overloaded_for_good,
        fails_with_no_effect("OVERLOADED"),
    ),
    (CommandWithInput("exec"), from_the_start, rate_limited, WHOLE),
    # Retries end at the deadline, or after `retry_for`.
    (
        LargeCommand("exec", deadline=DEADLINE),
        sandbox_full,
        overloaded_for_good,
        fails_with_no_effect("DEADLINE_EXCEEDED"),
    ),
    (Command("exec", deadline=DEADLINE), in_request, cut_for_good, fails_with_no_effect("DEADLINE_EXCEEDED")),
    (Events(deadline=DEADLINE), in_answer, cut_for_good, fails_with_no_effect("DEADLINE_EXCEEDED")),
    (Command("spawn", retry_for=0.2), in_answer, cut_for_good, LOST_AFTER_EFFECT),
    (Download(directory=True, retry_for=0.2), in_answer, cut_for_good, LOST),
    (Upload("upload", retry_for=0.2), in_request, cut_for_good, LOST),
]


def name_of(row):
    work, moment, fault, _ = row
    return f"{'every_stream' if work is EVERY_STREAM else work}-{moment.__name__}-{fault.__name__}"


def serve(**settings):
    with (
        scratch_directory() as directory,
        closing(Server(directory, http_listen=f"unix:{directory}/http.sock", **settings)) as server,
        sandkeeper.Client(server.start().address, api_key="", ca_file="") as server.client,
    ):
        yield server


@pytest.fixture(scope="module")
def usual_server():
    yield from serve(sandbox_max_bytes_in_flight=faults.SANDBOX_BYTES_IN_FLIGHT)


@pytest.fixture(scope="module")
def rate_limited_server():
    yield from serve(key_rate_limit=5, key_rate_burst=1, ephemeral=True)


@pytest.fixture(scope="module", params=DRIVERS)
def driver(request):
    with closing(Driver(DRIVERS[request.param])) as driver:
        yield driver


@pytest.mark.parametrize("row", TABLE, ids=name_of)
def test_a_fault_has_its_stated_outcome(request, driver, tmp_path_factory, row):
    work, moment, fault, outcome = row
    works = copy.deepcopy(work if work is EVERY_STREAM else [work])
    server = request.getfixturevalue("rate_limited_server" if fault is rate_limited else "usual_server")
    with ExitStack() as stack:
        jobs = []
        for work in works:
            box = stack.enter_context(server.client.sandbox(main_command=work.main_command))
            jobs.append(work.set_up(server.client, box, tmp_path_factory.mktemp("work")))
        port = server.settings["http_listen"] if driver.over_http else server.address
        scene = faults.Scene(server, stack.enter_context(closing(Relay(port))), driver, works, jobs)

        moment(scene)
        fault(scene)
        for work in works:
            work.go_on()

        for work, answer in zip(works, scene.let_jobs_end(), strict=True):
            assert answer.get("error") == outcome.error
            work.check(answer, outcome)
