import itertools
import os
from contextlib import suppress
from pathlib import Path

from sandkeeper_server.errors import SandkeeperError
from sandkeeper_server.providers.local.storage import Origin, Storage


class Crash(BaseException):
    pass


def snapshot(storage, uid, name):
    root, draft = storage.root(uid), storage.new_draft(name)
    draft.mkdir()
    (draft / name).touch()
    storage.add_snapshot(name, draft, root.layers[0] if root.layers else None, root.origin)


def create(storage, uid, snapshot_uid=None):
    storage.begin(uid, snapshot_uid, Origin(many_ids=True))
    storage.finish_in_place(uid)


def history(storage):
    create(storage, "source")
    snapshot(storage, "source", "first")
    create(storage, "child", "first")
    storage.discard_snapshot("first")
    snapshot(storage, "child", "second")
    storage.discard_sandbox("child")
    create(storage, "grandchild", "second")
    storage.discard_snapshot("second")
    storage.discard_sandbox("grandchild")


def survives(directory, monkeypatch, steps):
    """Whether the history ends within this many changes to the disk."""
    storage, remaining = Storage(directory), iter(range(steps))

    def or_crash(change):
        def counted(*arguments, **options):
            if next(remaining, None) is None:
                raise Crash
            return change(*arguments, **options)

        return counted

    with monkeypatch.context() as patch, suppress(Crash):
        patch.setattr(os, "fsync", lambda descriptor: None)
        for name in ("mkdir", "rename", "symlink_to", "unlink", "touch"):
            patch.setattr(Path, name, or_crash(getattr(Path, name)))
        history(storage)
        return True
    return False


def inherited(storage, uid):
    return [name for layer in storage.root(uid).layers for name in os.listdir(layer)]


def test_a_crash_at_any_step_loses_no_layer_in_use_and_leaks_none(tmp_path, monkeypatch):
    for steps in itertools.count():
        directory = tmp_path / str(steps)
        directory.mkdir()
        finished = survives(directory, monkeypatch, steps)
        storage = Storage(directory)

        storage.sweep()

        for name, expected in (("first", ["first"]), ("second", ["second", "first"])):
            with suppress(SandkeeperError):
                create(storage, name, name)
            if storage.has_snapshot(name):
                assert inherited(storage, name) == expected
        for uid, expected in (("child", ["first"]), ("grandchild", ["second", "first"])):
            if (storage.sandbox(uid) / "files").exists():
                assert inherited(storage, uid) == expected
        for name in ("source", "child", "grandchild", "first", "second"):
            storage.discard_sandbox(name)
            storage.discard_snapshot(name)
        assert os.listdir(directory / "layers") == []
        if finished:
            break
    assert steps > 30
