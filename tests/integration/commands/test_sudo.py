import shutil
import signal

import pytest

from sandkeeper.v1 import file_service_pb2
from tests.conftest import PROVIDERS
from tests.harness.commands import call, follow, outcome, processes, result_of, start, wait_for_file
from tests.harness.docker_backend import BUSYBOX, GVISOR
from tests.harness.needs import require_users
from tests.harness.server import fails_with
from tests.harness.waiting import PATIENCE, wait_for

PROMPT = b"ready> "


def create(server, **spec):
    """Its default user is not root, and has /workspace."""
    require_users(server)
    place = server.backend.spec
    user = "daemon" if place.get("provider") == "modal" else "app" if place else ""
    return server.create(**{"user": user, "sudo": True} | spec)


@pytest.fixture(scope="module", params=PROVIDERS)
def box(request, server_of):
    box = create(server_of(request.param), env={"FROM_SPEC": "spec"}, secret_env={"TOKEN": "secret"})
    yield box
    box.destroy()


def failure(box, script, **options):
    response = box.exec(script, **options)
    assert (response.result.exit_code, response.stdout.text) == (1, ""), response
    return response.stderr.text


def type_in(box, command_id, keys):
    call(box, "WriteStdin", command_id=command_id, data=keys)


class Typist:
    """An interactive bash on a terminal."""

    def __init__(self, box):
        self.box = box
        self.id = start(box, argv=["bash", "--norc", "-i"], terminal={}, env={"PS1": PROMPT.decode()})
        self.reader = follow(box, self.id).until(PROMPT)

    def type(self, keys, until):
        self.reader.stdout.clear()
        type_in(self.box, self.id, keys)
        return bytes(self.reader.until(until).stdout)


@pytest.fixture
def typist(box):
    typist = Typist(box)
    yield typist
    call(box, "KillCommand", command_id=typist.id, signal=signal.SIGKILL)


def test_the_default_user_becomes_root_and_no_other_does(box):
    assert box.created.spec.sudo
    assert box.output("test $(id -u) != 0 && sudo id -u") == "0\n"
    assert box.output(argv=["sudo", "id", "-u"]) == "0\n"
    assert box.output("sudo sudo id -u", user="root") == "0\n"
    assert "only the default user" in failure(box, "sudo id", user="nobody")
    assert "only the default user" in failure(box, "sudo -u nobody sudo id")
    box.output("sudo chmod 666 /run/sandkeeper/sudo")
    assert "only the default user" in failure(box, "sudo id", user="nobody")


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("sudo -u nobody id -un", "nobody"),
        ("sudo -nHu#65534 id -u", "65534"),
        ("sudo --user=nobody --group root -- id -g", "0"),
        ("test $(sudo -g '#5' id -u) = $(id -u) && sudo -g '#5' id -g", "5"),
        ("echo typed | sudo -S -k -p 'Password: ' cat", "typed"),
        ("sudo -k && sudo -K && sudo -v && sudo -n true && echo fine", "fine"),
        ("sudo -l | tail -1", "    (ALL : ALL) NOPASSWD: ALL"),
        ("sudo -l /bin/sh -c x", "/bin/sh -c x"),
        ("sudo -V | cut -c -12", "Sudo version"),
        ("sudo -D /etc pwd", "/etc"),
        ("(cd /tmp; sudo pwd)", "/tmp"),
        ("sudo -i pwd", "/root"),
        ("sudo -i echo '$USER' 'a  b;' é", "root a  b; é"),
        ("echo 'echo $0' | sudo -i", "-bash"),
        ("echo 'id -u' | sudo -s", "0"),
        ("sudo -b sh -c 'sleep 0.1; echo later' | cat", "later"),
        ("(umask 077; ulimit -Sn 99; sudo sh -c 'echo $(umask) $(ulimit -Sn)')", "0077 99"),
        ("(umask 0; sudo sh -c umask)", "0022"),
        ("sudo sh -c 'ls /proc/$$/fd' 7</dev/null | xargs", "0 1 2"),
        ("sudo cat <&-; echo $?", "0"),
        ("sudo sh -c 'exit 42'; echo $?", "42"),
        ("sudo yes | head -1; echo ${PIPESTATUS[0]}", "y\n141"),
        ("sudo printf %s $'\\xff' '' | od -An -tx1", " ff"),
        ("echo 'id -u' >plain; chmod +x plain; sudo ./plain", "0"),
        ("nohup sudo sh -c 'kill -HUP $$; echo alive'", "alive"),
        ("timeout 1 sudo sh -c 'sleep 300; :' | cat; echo ended", "ended"),
        ("(mkdir gone; cd gone; rmdir ../gone; sudo id -u)", "0"),
        ("sudo echo $(seq 50000) | wc -w", "50000"),
        ("for n in $(seq 12); do sudo id -u & done | grep -c 0", "12"),
    ],
)
def test_it_is_used_as_real_sudo_is(box, script, expected):
    assert box.output(script) == f"{expected}\n"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("sudo missing", "sudo: missing: command not found\n"),
        ("sudo -u missing id", "sudo: unknown user missing\n"),
        ("sudo -g missing id", "sudo: unknown group missing\n"),
        ("sudo -D /missing id", "sudo: unable to change directory to /missing: No such file or directory\n"),
        ("sudo -Z id", "sudo: invalid option -- 'Z'\nusage: sudo"),
    ],
)
def test_a_mistake_is_named(box, script, message):
    assert failure(box, script).startswith(message)


def test_the_environment_is_reset_except_for_the_sandboxs_own(box):
    def variables(flags):
        lines = box.output(f"OWN=own LC_TIME=C PYTHONPATH=/p sudo {flags} env").splitlines()
        return dict(line.split("=", 1) for line in lines)

    name, home = box.output("id -un; echo $HOME").split()
    plain, kept = variables("A=b=c"), variables("-E")
    expected = {"HOME": "/root", "USER": "root", "SUDO_USER": name, "LC_TIME": "C", "A": "b=c"}
    assert plain.items() >= (expected | {"FROM_SPEC": "spec", "TOKEN": "secret"}).items()
    assert not {"OWN", "PYTHONPATH", "LD_LIBRARY_PATH"} & set(plain)
    assert "/usr/sbin" in plain["PATH"].split(":")
    assert (kept["OWN"], kept["HOME"], kept["USER"], "PYTHONPATH" in kept) == ("own", home, "root", False)
    assert variables("-EH")["HOME"] == "/root"
    assert variables("--preserve-env=PYTHONPATH,UNSET")["PYTHONPATH"] == "/p"


@pytest.mark.parametrize("path", ["/usr/bin:/bin", "/nowhere"])
def test_it_is_found_whatever_path_the_caller_sets(box, path):
    assert box.output("sudo id -u", env={"PATH": path}) == "0\n"
    assert box.output(argv=["sudo", "id", "-u"], env={"PATH": path}) == "0\n"
    session = call(box, "CreateSession", env={"PATH": path}).session.session_id
    assert box.output("sudo id -u", session_id=session) == "0\n"


def test_a_death_by_signal_is_sudos_own(box):
    result = box.exec(argv=["sudo", "sh", "-c", "kill -USR1 $$"]).result
    assert (outcome(result), result.signal) == ("SIGNALED", signal.SIGUSR1)


def test_a_signal_to_sudo_reaches_the_command(box):
    script = """
        sudo sh -c 'trap "echo caught; exit 7" HUP; touch trapping; while :; do sleep 0.05; done' &
        until test -e trapping; do sleep 0.01; done; kill -HUP $!; wait $!; echo $?"""
    assert box.output(script) == "caught\n7\n"


def test_killing_sudo_kills_the_command(box):
    box.output("sudo sh -c 'touch began; sleep 661' & until test -e began; do sleep 0.01; done; kill -9 $!")
    wait_for(lambda: "sleep 661" not in processes(box))


def test_what_it_starts_is_killed_with_its_command(box):
    script = "sudo sh -c 'setsid sleep 662 & (env -i sleep 662 &); touch forked; sleep 662'"
    command_id = start(box, script)
    wait_for_file(box, "forked")
    call(box, "KillCommand", command_id=command_id)
    assert (outcome(result := result_of(box, command_id)), result.exit_code) == ("CANCELLED", 143)
    assert outcome(box.exec(script, timeout=1).result) == "TIMED_OUT"
    assert "sleep 662" not in processes(box)


def test_what_it_leaves_running_outlives_its_command_until_that_is_killed(box):
    script = "sudo sh -c 'sleep 663 &' >/dev/null; sudo nohup sleep 664 &>/dev/null & sudo -b sleep 665"
    box.output(script, command_id="leaves")
    left = {"sleep 663", "sleep 664", "sleep 665"}
    wait_for(lambda: left <= set(processes(box)))
    call(box, "KillCommand", command_id="leaves")
    wait_for(lambda: not left & set(processes(box)))


def test_a_root_shell_has_a_terminal_with_its_size_and_job_control(box, typist):
    assert b"job control" not in typist.type(b"sudo PS1=$'\\x23 ' -i\r", b"# ")
    call(box, "ResizeTerminal", command_id=typist.id, rows=50, columns=132)
    typist.type(b"until stty size | grep 132; do sleep 0.01; done >/dev/tty; id -un\r", b"50 132\r\nroot\r\n")
    typist.type(b"sh -c 'echo u\"\"p; exec sleep 666'\r", b"up\r\n")
    typist.type(b"\x03", b"# ")
    typist.type(b"exit 9\r", PROMPT)
    typist.type(b"echo status $?\r", b"status 9\r\n")


# `su` needs PAM files, which the Modal stand-in's images lack.
@pytest.mark.parametrize("box", ["local", "local_image", "docker"], indirect=True)
def test_sudo_su_gives_a_root_shell_that_outlives_ctrl_c(typist):
    typist.type(b"sudo su\r", b"su\r\n")
    typist.type(b"echo uid $(id -u); sh -c 'echo u\"\"p; exec sleep 667'\r", b"uid 0\r\nup\r\n")
    typist.type(b"\x03", b"^C")
    typist.type(b"echo still $(id -u)\r", b"still 0\r\n")


def test_ctrl_z_and_ctrl_c_work_through_it(typist):
    typist.type(b"sudo sh -c 'echo u\"\"p; exec sed s/a/b/'\r", b"up\r\n")
    assert b"Stopped" in typist.type(b"\x1a", PROMPT)
    typist.type(b"fg\r", b"sed")
    typist.type(b"aaa\r", b"baa\r\n")
    typist.type(b"\x03", PROMPT)
    typist.type(b"echo status $?\r", b"status 130\r\n")


def test_in_a_pipeline_it_takes_the_terminal_only_when_asked(typist):
    script = b"echo piped | sudo sh -c 'cat; echo a\"\"sk >&2; read a </dev/tty; echo got $a'\r"
    assert b"\r\r" not in typist.type(script, b"ask\r\n")
    typist.type(b"answer\r", b"got answer")


def test_input_that_ends_before_sudo_starts_still_ends(box):
    command_id = start(box, argv=["sudo", "wc", "-l"], terminal={})
    call(box, "WriteStdin", command_id=command_id, data=b"a\nb\n", close=True)
    assert follow(box, command_id).finish().stdout.endswith(b"2\r\n")


def test_when_it_is_off_it_says_so_and_root_still_has_it(any_server):
    box = create(any_server, sudo=False)
    try:
        assert box.created.spec.HasField("sudo")
        # The Modal stand-in's /usr is read-only, so it gets no link.
        sudo = "/run/sandkeeper/bin/sudo" if box.created.spec.provider == "modal" else "sudo"
        assert "create one with sudo=True" in failure(box, f"{sudo} id")
        assert box.output(f"{sudo} -u nobody id -un", user="root") == "nobody\n"
    finally:
        box.destroy()


def test_the_main_command_has_it_at_every_start(any_server):
    box = create(any_server, main_command=["sh", "-c", "sudo sh -c 'id -u >>ids'; exec sleep 999"])
    try:
        wait_for(lambda: box.exec("cat ids").stdout.text == "0\n")
        box.call("StopSandbox")
        wait_for(lambda: box.exec("cat ids").stdout.text == "0\n0\n")
    finally:
        box.destroy()


@pytest.mark.parametrize("provider", ["local", "local_image", "docker"])
def test_the_proxy_and_the_sandboxs_tools_are_at_hand(server_of, provider):
    env = {"PATH": "/workspace/tools:/usr/bin:/bin"}
    box = create(server_of(provider), env=env, network={"mode": "NETWORK_MODE_PUBLIC"})
    try:
        box.output("mkdir tools; echo 'echo $https_proxy $NO_PROXY' >tools/show; chmod +x tools/show")
        assert box.output("env -i /usr/bin/sudo show") == box.output("show") != "\n"
    finally:
        box.destroy()


@pytest.mark.parametrize("provider", ["local_image", "docker"])
def test_an_images_own_sudo_runs_only_while_ours_is_off(server_of, provider):
    server = server_of(provider)
    boxes = [server.create()]

    def fork(**spec):
        snapshot_id = boxes[-1].call("CreateSnapshot").snapshot.snapshot_id
        boxes.append(server.create(snapshot_id=snapshot_id, **spec))
        return boxes[-1]

    try:
        assert not boxes[0].created.spec.sudo
        boxes[0].output("rm /usr/bin/sudo; install -m 4755 /bin/echo /usr/bin/sudo")
        assert fork().output("sudo id -u") == "id -u\n"
        assert fork(sudo=True, user="app").output("sudo id -u; /usr/bin/sudo id -u") == "0\n0\n"
        assert fork().output("sudo id -u") == "id -u\n"
    finally:
        for box in boxes:
            box.destroy()


def test_users_apply_to_commands_sessions_and_files(box):
    session = call(box, "CreateSession", user="nobody").session.session_id
    assert box.output("id -un", session_id=session) == box.output("id -un", user="nobody") == "nobody\n"
    request = file_service_pb2.MakeDirectoryRequest(sandbox_id=box.id, path="/theirs", user="nobody")
    with fails_with("FILE_PERMISSION_DENIED"):
        box.server.files.MakeDirectory(request, timeout=PATIENCE)
    request.path = "/tmp/theirs"
    box.server.files.MakeDirectory(request, timeout=PATIENCE)
    assert box.output("stat -c %U /tmp/theirs") == "nobody\n"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("runsc"), reason="gVisor is not installed")
def test_under_gvisor_it_has_a_terminal_and_is_killed_with_its_command(start_server, backend_of):
    box = create(start_server(backend_of("docker"), docker_runtime=GVISOR))
    try:
        assert "only the default user" in failure(box, "sudo id", user="nobody")
        assert box.output("sudo printenv SUDO_USER; sudo chmod 666 /run/sandkeeper/sudo") == "app\n"
        assert "only the default user" in failure(box, "sudo id", user="nobody")
        reader = follow(box, start(box, "sudo sh -c 'test -t 0 && id -u'", terminal={})).finish()
        assert reader.stdout == b"0\r\n"
        command_id = start(box, "sudo sh -c 'setsid sleep 662 & touch forked; sleep 662'")
        wait_for_file(box, "forked")
        call(box, "KillCommand", command_id=command_id)
        assert result_of(box, command_id).exit_code == 143
        assert "sleep 662" not in processes(box)
    finally:
        box.destroy()


def test_on_docker_it_needs_no_c_library_or_bash_of_the_image(server_of):
    box = create(server_of("docker"), image=BUSYBOX)
    try:
        assert box.output(argv=["sudo", "id", "-u"]) == "0\n"
    finally:
        box.destroy()
