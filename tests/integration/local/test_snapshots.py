import os
from contextlib import ExitStack

import pytest

from sandkeeper.v1 import sandbox_service_pb2
from tests.harness.waiting import PATIENCE, wait_for
from tests.integration.local.conftest import capabilities_of

ODD_FILES = """set -e
mkdir -p package/sub replaced shut; echo code > package/sub/module; echo old > replaced/old; echo x > doomed
echo shared > one; ln one package/two; ln -s /nowhere dangling; mkfifo pipe; truncate -s 1G sparse
echo secret > shut/file; chmod 0 shut/file; chmod 0 shut; echo '#!/bin/sh' > $'new\\nline\\xff'
chmod 4751 new*; touch -d @1000000000 one package
python3 -c "
import os
os.setxattr('one', 'user.note', b'kept')
for _ in range(600): os.mkdir('long-name'); os.chdir('long-name')
open('bottom', 'w').close()"
"""
DESCRIBE = """
find . -mindepth 1 -path ./long-name -prune -o -type d -printf '%p %m %T@\\n' \
    -o -printf '%p %y %m %n %s %T@ %l\\n' | sort | cat -v
find long-name -name bottom -printf '%d\\n'; du -k sparse; cat one package/sub/module
python3 -c "import os; print(os.getxattr('one', 'user.note'))"
"""


def snapshot(box):
    return box.call("CreateSnapshot").snapshot.snapshot_id


def delete(server, snapshot_id):
    request = sandbox_service_pb2.DeleteSnapshotRequest(snapshot_id=snapshot_id)
    server.sandboxes.DeleteSnapshot(request, timeout=PATIENCE)


@pytest.fixture
def fork(host_server, create):
    """Snapshots a sandbox, starts one from that, and deletes the snapshot."""

    def fork(box):
        with ExitStack() as stack:
            stack.callback(delete, host_server, snapshot_id := snapshot(box))
            return create(snapshot_id=snapshot_id)

    return fork


def test_a_fork_has_every_kind_of_file_as_it_was(create, fork):
    source = create()
    source.output(ODD_FILES)

    assert fork(source).output(DESCRIBE) == source.output(DESCRIBE)


def test_deletions_and_renames_in_a_fork_hold_in_its_own_forks(create, fork):
    source = create()
    source.output(ODD_FILES)
    child = fork(source)

    child.output("set -e; rm doomed; rm -r replaced; mkdir replaced; touch replaced/new; mv package moved")

    grandchild = fork(child)
    assert grandchild.output("cat moved/sub/module; ls replaced; ls -d doomed package; :") == "code\nnew\n"
    assert source.output("ls replaced; cat doomed package/sub/module") == "old\nx\ncode\n"


def test_an_inherited_directory_is_renamed_in_one_step_where_the_host_allows(create, fork, host_server, user):
    source = create()
    source.output("mkdir package; touch package/module")

    renamed = fork(source).exec('python3 -c \'import os; os.rename("package", "/tmp/package")\'')

    if user.startswith("root") or not capabilities_of(host_server).copy_on_write_forks:
        assert renamed.result.exit_code == 0
    else:
        assert "Invalid cross-device link" in renamed.stderr.text


def test_a_fork_with_overlays_takes_no_space_for_what_it_inherits(create, fork, host_server):
    source = create()
    source.output("head -c 8M /dev/urandom > data")

    used = fork(source).call("GetSandboxUsage").disk_bytes

    assert (used < 1 << 20) == capabilities_of(host_server).copy_on_write_forks


def test_a_chain_deeper_than_an_overlay_takes_keeps_its_files_and_is_reclaimed(create, fork, host_server):
    box = create()
    box.output("mkdir step0; echo carried > step0/file")
    for step in range(1, 36):
        parent, box = box, fork(box)
        parent.destroy()
        box.output(f"mv step{step - 1} step{step}; echo {step} >> history")

    assert box.output("ls; cat step35/file; wc -l < history").split() == [
        "history",
        "step35",
        "carried",
        "35",
    ]
    layers = host_server.data_dir / "local/layers"
    wait_for(lambda: len(os.listdir(layers)) < 32)
    box.destroy()
    wait_for(lambda: not os.listdir(layers) and not os.listdir(host_server.data_dir / "local/trash"))


def test_a_snapshot_of_a_busy_sandbox_succeeds_and_lets_it_go_on(create, fork):
    source = create()
    source.output("""echo steady > steady
    while :; do mkdir -p a/b; touch a/b/c; rm -r a; ln -s /usr a; rm a; echo >> ticks; done &""")

    for _ in range(3):
        assert fork(source).output("cat steady; test ! -d a/bin || test -L a") == "steady\n"

    source.output("rm -f ticks; until [ -e ticks ]; do sleep 0.05; done")


def test_without_overlays_a_fork_is_a_whole_copy_even_of_a_layered_snapshot(own_server):
    server = own_server()
    source = server.create()
    source.output(ODD_FILES)
    layered = server.create(snapshot_id=(first := snapshot(source)))
    layered.output("rm doomed; mv replaced renamed")
    expected, second = layered.output(DESCRIBE), snapshot(layered)
    server.stop()
    server.settings["local_overlays"] = False
    server.start()

    copy = server.create(snapshot_id=second)

    assert not capabilities_of(server).copy_on_write_forks
    for box in (source, layered):
        box.destroy()
    delete(server, first)
    delete(server, second)
    assert not (server.data_dir / "local/sandboxes" / copy.created.uid / "base").is_symlink()
    assert copy.output(DESCRIBE) == expected
    assert copy.output("echo more >> one; mv package moved; cat moved/two") == "shared\nmore\n"
    copy.destroy()
    wait_for(lambda: not os.listdir(server.data_dir / "local/layers"))
