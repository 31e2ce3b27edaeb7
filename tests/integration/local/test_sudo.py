"""Who gets sudo at each level of host. tests/integration/commands/test_sudo.py has how it behaves."""

import pytest

from tests.harness.commands import call
from tests.harness.server import fails_with
from tests.integration.local.conftest import capabilities_of


@pytest.fixture
def with_users(host_server, user):
    assert capabilities_of(host_server).users == (user in ("root", "ranged"))
    return capabilities_of(host_server).users


def test_unset_it_is_on_where_the_host_allows(host_server, create, with_users):
    box = create()
    assert box.get().spec.sudo == capabilities_of(host_server).sudo == with_users
    if with_users:
        script = (
            "sudo install /bin/true /usr/local/bin/new && sudo mkdir /testbed && new && /usr/bin/sudo id -u"
        )
        assert box.output(script) == "0\n"
        assert not create(user="sandbox").created.spec.sudo
    else:
        response = box.exec("sudo id")
        assert (response.result.exit_code, "only one user" in response.stderr.text) == (1, True)
        with fails_with("SPEC_UNSUPPORTED") as failure:
            create(sudo=True)
        assert failure.metadata["field"] == "spec.sudo"


def test_a_fork_makes_its_own_choice(create, with_users):
    def fork(source, **spec):
        return create(snapshot_id=source.call("CreateSnapshot").snapshot.snapshot_id, **spec)

    without = fork(create(), sudo=False)
    assert without.exec("sudo true").result.exit_code == 1
    assert (fork(without).exec("sudo true").result.exit_code == 0) == with_users


def test_a_repeated_create_is_compared_as_it_was_asked(host_server, create):
    box = create()
    assert host_server.create(box.id).created.uid == box.created.uid
    with fails_with("SANDBOX_EXISTS"):
        host_server.create(box.id, sudo=False)


def test_without_sudo_a_user_can_change_none_of_roots_working_files(create, with_users):
    box = create(sudo=False)
    if not with_users:
        with fails_with("USER_UNSUPPORTED"):
            box.exec("true", user="root")
        return
    call(box, "CreateSession", session_id="admin", user="root")
    box.output("kept=1", session_id="admin")
    box.call("StopSandbox")
    assert box.output("echo $kept $(id -u)", session_id="admin") == "1 0\n"
    roots = box.output("find /run/sandkeeper /var/lib/sandkeeper -user root ! -type s", user="root").split()
    assert {"/run/sandkeeper/bin/sudo", "/var/lib/sandkeeper/shells/admin.state"} <= set(roots)
    others = ["/etc", "/etc/passwd", "/usr/bin", "/usr/local/bin", "/var/lib"]
    writable = 'for path; do test ! -w "$path" || echo "$path"; done'
    assert box.output(argv=["sh", "-c", writable, "sh", *roots, *others]) == ""
    assert box.exec("mv /run/sandkeeper /run/moved").result.exit_code == 1

    box.output(argv=["rm", "-r", "/run/sandkeeper"], user="root")
    box.output(argv=["ln", "-s", "/workspace", "/run/sandkeeper"])
    assert box.output("stat -c '%U %F' /run/sandkeeper", session_id="admin") == "root directory\n"


def test_bad_requests_on_its_socket_do_no_harm(create, with_users):
    program = """
import socket
def connect():
    connection = socket.socket(socket.AF_UNIX)
    connection.connect("/run/sandkeeper/sudo")
    return connection, connection.recv(2)[0]
for descriptors in ([0], [0, 1, 2, 0], [0] * 200):
    for request in (b"\\xff" * 4, b"\\0\\0\\0\\2{}", b"\\0\\0\\0\\1[", b"\\0"):
        connection, _ = connect()
        socket.send_fds(connection, [request], descriptors)
        connection.shutdown(socket.SHUT_WR)
        try:
            assert connection.recv(2) == b""
        except ConnectionResetError:
            pass
silent = [connect() for _ in range(300)]
print(*sorted({answer for _, answer in silent}))
"""
    box = create()
    if with_users:
        assert box.output(argv=["/usr/bin/python3", "-c", program]) == "1 2\n"
        assert box.output("until sudo id -u; do :; done", timeout=30) == "0\n"
    else:
        assert box.exec("test -e /run/sandkeeper/sudo").result.exit_code == 1
