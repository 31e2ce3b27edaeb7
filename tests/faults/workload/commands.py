"""Commands, cells and files, each of which leaves a trace for the audits."""

from tests.faults.history import content_of

_CHUNK_BYTES = 32 << 10


def _quick(client):
    return client.traced(client.rng.choice([":", ":", ":", "sleep 0.05", "sleep 0.3"]))


def execute(client):
    _perhaps_twice(client, "Exec", sandbox_id=client.any_sandbox(), **_quick(client))


def run_code(client):
    command_id = client.new_id("cell")
    code = f"with open('runs', 'a') as runs: print({command_id!r}, file=runs)\nprint({command_id!r})"
    call = _perhaps_twice(
        client, "RunCode", sandbox_id=client.any_sandbox(), command_id=command_id, code=code
    )
    if call.exited_zero and not call.response.truncated:
        printed = "".join(output.stdout for output in call.response.outputs)
        client.note(f"the output of {command_id}", f"{command_id}\n".encode(), printed.encode())


def _perhaps_twice(client, method, **request):
    """The second time is as if the answer had been lost on the way."""
    call = client.call(method, **request)
    return client.call(method, **request) if client.rng.random() < 0.2 else call


def execute_on_instance(client):
    sandbox = client.require("GetSandbox", sandbox_id=client.any_sandbox()).sandbox
    request = {"sandbox_id": sandbox.sandbox_id, "if_instance_id": sandbox.instance_id, **_quick(client)}
    client.caller.insist("Exec", **request)


def overrun(client):
    request = {"sandbox_id": client.any_sandbox(), "command": {"argv": ["sleep", "infinity"]}}
    client.caller.once("Exec", client.rng.uniform(1, 1.5), **request)


def start_command(client):
    call = client.call("StartCommand", sandbox_id=client.any_sandbox(), **_quick(client))
    if call.failure is None:
        client.population.commands.setdefault(call.sandbox_id, []).append(call.request["command_id"])


def write_file(client):
    path, size = f"files/{client.new_id('file')}", int(300_000 ** client.rng.random())
    header = {"sandbox_id": client.any_sandbox(), "path": path}
    messages = [{"header": header}, *upload_of(content_of(path, size))]
    client.call("WriteFile", messages=messages, size=size, **header)


def upload_of(content):
    pieces = (content[start : start + _CHUNK_BYTES] for start in range(0, len(content), _CHUNK_BYTES))
    return [*({"data": piece} for piece in pieces), {"commit": {}}]
