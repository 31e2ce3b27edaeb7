"""The Python SDK's driver; `drivers.py` has the contract."""

import json
import sys
import threading
from contextlib import nullcontext
from pathlib import Path

import sandkeeper
from sandkeeper import errors


def ended(result):
    return {"outcome": result.outcome, "exit_code": result.exit_code}


def collected(result, write):
    write(result.stdout_bytes)
    return ended(result)


def followed(stream, write):
    with stream:
        for piece in stream:
            write(piece.data if piece.stream == "stdout" else b"")
    return ended(stream.result)


def perform(client, box, job, write):
    match job:
        case {"op": "exec", "script": script, "source": source}:
            with Path(source).open("rb") as stdin:
                return collected(box.exec(script, stdin=stdin), write)
        case {"op": "exec", "script": script}:
            return collected(box.exec(script), write)
        case {"op": "stream", "script": script}:
            return followed(box.stream(script), write)
        case {"op": "spawn", "script": script}:
            return collected(box.spawn(script).wait(), write)
        case {"op": "follow", "command_id": command_id}:
            return followed(box.get_command(command_id).stream(), write)
        case {"op": "run_code", "code": code}:
            result = box.run_code(code)
            write(result.stdout.encode())
            return {"outcome": result.outcome}
        case {"op": "stream_code", "code": code}:
            with box.stream_code(code) as outputs:
                for output in outputs:
                    write(output.text.encode() if output.kind == "stdout" else b"")
            return {"outcome": outputs.result.outcome}
        case {"op": "logs", "until": until}:
            with box.stream_logs(tail=None) as entries:
                for entry in entries:
                    write(f"{entry.line}\n".encode())
                    if entry.line == until:
                        break
        case {"op": "events", "until": until}:
            with client.watch_events(sandbox_id=box.id, from_beginning=True) as events:
                for event in events:
                    write(f"{event.event_id}\n".encode())
                    if event.event_type == until:
                        break
        case {"op": "watch", "path": path}:
            with box.files.watch(path) as changes:
                write(b"ready\n")
                for change in changes:
                    write(f"{change.kind}\n".encode())
                    if change.kind == "overflow":
                        break
        case {"op": "read", "path": path}:
            write(box.files.read_bytes(path))
        case {"op": "read_stream", "path": path}:
            with box.files.stream(path) as pieces:
                for piece in pieces:
                    write(piece)
        case {"op": "download", "path": path, "target": target}:
            box.files.download(path, target)
        case {"op": "write", "path": path, "source": source}:
            box.files.write(path, Path(source).read_bytes())
        case {"op": "write_stream", "path": path, "source": source}:
            with Path(source).open("rb") as file:
                box.files.write(path, file)
        case {"op": "upload", "path": path, "source": source}:
            box.files.upload(source, path)
        case {"op": "move", "path": path, "target": target}:
            box.files.move(path, target)
        case _:
            raise ValueError(f"no such op: {job['op']}")
    return {}


def answer_to(job):
    settings = {"retry_for": job["retry_for"]} if "retry_for" in job else {}
    try:
        with (
            sandkeeper.Client(job["address"], **settings) as client,
            Path(job["output"]).open("ab", 0) as output,
        ):
            box = client.get_sandbox(job["sandbox_id"])
            with sandkeeper.deadline(job["deadline"]) if "deadline" in job else nullcontext():
                return perform(client, box, job, output.write)
    except errors.DeadlineExceededError:
        return {"error": "DEADLINE_EXCEEDED"}
    except errors.ConnectionFailedError:
        return {"error": "CONNECTION_FAILED"}
    except Exception as error:
        return {"error": getattr(error, "reason", "") or repr(error)}


def main():
    printing = threading.Lock()

    def do(job):
        answer = answer_to(job) | {"id": job["id"]}
        with printing:
            print(json.dumps(answer), flush=True)

    for line in sys.stdin:
        threading.Thread(target=do, args=[json.loads(line)], daemon=True).start()


if __name__ == "__main__":
    main()
