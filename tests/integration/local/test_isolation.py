import os
import socket
import sys
from pathlib import Path

from sandkeeper_server.providers.local.forks import ROOT_CAPABILITIES
from sandkeeper_server.providers.local.processes import with_argument
from tests.conftest import scratch_directory
from tests.harness.needs import needs_program
from tests.harness.observing import read_each
from tests.harness.pool import cgroup_name, pooled_guests
from tests.harness.waiting import wait_for
from tests.integration.local.conftest import LEVELS


def python(box, program, user=""):
    return box.output(argv=["python3", "-c", program], user=user)


def status_of(text):
    return {name: value.split() for name, _, value in (line.partition(":") for line in text.splitlines())}


def test_the_hosts_files_outside_the_tool_directories_are_not_there(create, strongest_user):
    with scratch_directory() as elsewhere:
        paths = [elsewhere, __file__, "/etc/ssh", "/etc/machine-id", "/var/log/dpkg.log", "/root/.bashrc"]
        script = f"for p in {' '.join(map(str, paths))}; do test ! -e $p || echo $p; done"
        visible = create().output(script + "; grep -s '[$]' /etc/shadow; :", user=strongest_user)

    assert visible == ""


def test_the_data_directory_is_hidden_even_under_a_tool_directory(create, host_server, strongest_user):
    script = f"cd {host_server.directory}; mv data moved; ls; ls -A data; touch data/x 2>&- || echo no"
    listing = create().output(script, user=strongest_user)

    assert listing.split() == ["data", "server.log", "no"]


def test_only_the_sandboxs_own_directories_are_writable(create):
    own = ["/workspace", "/home/sandbox", "/tmp", "/var/tmp", "/run", "/dev/shm"]
    others = ["/", "/usr", "/usr/bin", "/lib", "/etc", "/dev", "/.sandkeeper", "/.sandkeeper/guest"]

    written = create().output(f"for d in {' '.join(own + others)}; do ! touch $d/new || echo $d; done")

    assert written.split() == own


def test_nothing_of_the_servers_environment_gets_in(create):
    seen = create().output("env; cat /proc/*/environ /proc/*/cmdline 2>&- | tr '\\0' '\\n'")

    assert "HOME=/home/sandbox" in seen
    assert "server-only-value" not in seen
    assert "LD_LIBRARY_PATH" not in seen


def test_a_sandbox_shares_no_namespace_with_the_host_or_another_sandbox(create):
    kinds = ["cgroup", "ipc", "mnt", "net", "pid", "user", "uts"]
    script = "readlink " + " ".join(f"/proc/self/ns/{kind}" for kind in kinds)

    seen = [os.readlink(f"/proc/self/ns/{kind}") for kind in kinds]
    seen += create().output(script).split() + create().output(script).split()

    assert len(set(seen)) == 3 * len(kinds)


def test_a_sandbox_sees_neither_the_files_nor_the_processes_of_another(create):
    first, second = create(), create()
    first.output("touch /tmp/mine /workspace/mine ~/mine /dev/shm/mine; sleep 1000 &")

    assert second.output("find /tmp /workspace ~ /dev/shm -name mine") == ""
    assert set(second.output("cat /proc/[0-9]*/comm 2>&-; true").split()) <= {"sandkeeper", "bash", "cat"}


def test_the_hosts_loopback_is_out_of_reach(create):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        program = f"""
import errno, socket
print(socket.if_nameindex(), errno.errorcode[socket.socket().connect_ex({listener.getsockname()})])
"""
        assert python(create(), program) == "[(1, 'lo')] ECONNREFUSED\n"


def test_code_is_never_the_hosts_root_and_has_no_way_up(create, strongest_user):
    box = create()
    of_root = sum(1 << number for number in ROOT_CAPABILITIES.values()) if strongest_user else 0

    inside = status_of(box.output("cat /proc/self/status"))
    outside = status_of(Path(f"/proc/{box.get().pid}/status").read_text())

    assert "0" not in outside["Uid"] + outside["Gid"] + outside["Groups"]
    assert outside["NSpid"][-1] == "1"
    for process in (inside, outside):
        held = [int(process[f"Cap{kind}"][0], 16) for kind in ("Inh", "Amb", "Prm", "Eff", "Bnd")]
        assert held == [0, 0, *[of_root if process is outside else 0] * 2, of_root]
        assert (process["NoNewPrivs"], process["Seccomp"]) == (["1"], ["2"])


def test_user_namespaces_and_unusual_sockets_are_refused(create, strongest_user):
    program = """
import ctypes, errno, socket
libc = ctypes.CDLL(None, use_errno=True)
def outcome(result):
    return errno.errorcode[ctypes.get_errno()] if result < 0 else "allowed"
print(outcome(libc.unshare(0x10000000)), outcome(libc.syscall(435, 0, 0)))
print(outcome(libc.socket(socket.AF_ALG, socket.SOCK_SEQPACKET, 0)))
"""
    assert python(create(), program, strongest_user).split() == ["EPERM", "ENOSYS", "EAFNOSUPPORT"]


def test_the_guest_cannot_be_killed_traced_or_starved(create, strongest_user):
    box = create()
    program = """
import ctypes, errno, os, resource, signal
for number in signal.valid_signals():
    os.kill(1, number)
for attempt in (
    lambda: open("/proc/1/mem", "rb"),
    lambda: os.readlink("/proc/1/fd/1"),
    lambda: open("/proc/1/oom_score_adj", "w"),
    lambda: open("/proc/1/task/1/oom_score_adj", "w"),
    lambda: open("/proc/1/environ", "rb"),
    lambda: os.stat("/proc/1/exe"),
    lambda: resource.prlimit(1, resource.RLIMIT_NOFILE, (0, 0)),
    lambda: os.setpriority(os.PRIO_PROCESS, 1, 19),
    lambda: os.setpriority(os.PRIO_USER, 0, 19),
    lambda: os.sched_setaffinity(1, os.sched_getaffinity(0)),
):
    try:
        attempt()
        print("allowed")
    except OSError as error:
        print("refused" if error.errno in (errno.EPERM, errno.EACCES, errno.EROFS) else error)
print("refused" if ctypes.CDLL(None).ptrace(16, 1, 0, 0) else "allowed")
"""
    assert python(box, program, strongest_user).split() == ["refused"] * 11
    assert box.exec("true").instance_id == box.created.instance_id


def test_what_the_guest_runs_on_cannot_be_moved_aside(create):
    script = "chmod u+w /; for d in /usr /lib /etc /.sandkeeper /proc; do ! mv $d /moved || echo $d; done"

    assert create().output(script) == ""


def test_the_hosts_ordinary_tools_work(create):
    script = """set -e
    git init -q repo && git -C repo -c user.name=A -c user.email=a@b commit -q --allow-empty -m first
    git -C repo log --format=%s
    python3 -m venv --without-pip env && env/bin/python -c 'import sys; print(sys.prefix)'
    python3 -c 'import multiprocessing as m; print(m.Pool(2).map(abs, [-1]))'
    python3 -c 'import ssl; print(ssl.create_default_context().cert_store_stats()["x509_ca"] > 0)'
    echo one two | awk '{print $2}'
    whoami; uname -n; getent hosts localhost >/dev/null
    touch file; ln file ~/linked; ln file /tmp/linked; stat -c %h file
    """
    expected = ["first", "/workspace/env", "[1]", "True", "two", "sandbox", "sandbox", "3"]

    assert create().output(script).split() == expected


@needs_program("cc")
def test_the_hosts_compiler_works(create):
    script = """
    echo 'int main(void) { return puts("compiled") < 0; }' | cc -include stdio.h -x c - && ./a.out
    """

    assert create().output(script) == "compiled\n"


def test_a_clean_command_finds_the_hosts_tools(create):
    """With one id, the user owns `/`, and /usr may be mounted from the same file system."""
    assert create().output(argv=["uname"], clean_env=True) == "Linux\n"


def test_an_interpreter_outside_the_tool_directories_does_not_bring_its_surroundings(create):
    prefix = Path(sys.base_prefix).resolve()

    is_visible = create().exec(argv=["test", "-e", str(prefix)]).result.exit_code == 0

    assert is_visible == prefix.is_relative_to("/usr")


def test_a_library_planted_at_the_interpreters_own_path_is_not_loaded_into_the_guest(create):
    box, libraries = create(), Path(sys.base_prefix).resolve() / "lib"
    box.exec(f"chmod u+w /; mkdir -p {libraries} && echo planted > {libraries}/libc.so.6")

    box.call("StopSandbox")

    assert box.output("echo woke") == "woke\n"


def test_links_left_where_the_host_mounts_and_removes_are_never_followed(create, host_server, strongest_user):
    box = create()
    with scratch_directory() as outside:
        outside.chmod(0o777)
        (outside / "precious").write_text("intact")
        script = f"""ln -s {outside} /workspace/link; mv /sys/fs /sys/old; ln -s {outside} /sys/fs
        chmod u+w / && for name in /tmp /var/lib /bin /sys; do mv $name $name.old; ln -s {outside} $name; done
        chmod 0 /"""
        box.exec(script, user=strongest_user)

        box.call("StopSandbox")
        assert box.output("readlink /workspace/link; /bin/sh -c 'echo woke'").split() == [
            str(outside),
            "woke",
        ]
        box.destroy()

        assert {path.name: path.read_text() for path in outside.iterdir()} == {"precious": "intact"}


def test_a_destroy_leaves_nothing_whatever_the_sandbox_made(create, host_server):
    box = create()
    name = f"daemon-{box.created.uid}"
    box.output(f"setsid bash -c 'exec -a {name} sleep 1000' >/dev/null 2>&1 &")
    box.output("mkdir -p shut/in; touch shut/in/f; chmod 0 shut/in shut")
    python(box, "import os\nfor _ in range(3000): os.mkdir('deeper'); os.chdir('deeper')")
    sandbox = box.get()
    cgroup = cgroup_name(sandbox.pid)
    wait_for(lambda: with_argument(name))

    assert not box.destroy().cleanup_pending

    assert with_argument(name) == []
    assert not os.path.exists(f"/proc/{sandbox.pid}")
    assert not list(host_server.data_dir.glob(f"local/*/{sandbox.uid}"))
    assert sandbox.uid not in Path(f"/proc/{host_server.process.pid}/mountinfo").read_text()
    assert not [path for path, _, _ in os.walk("/sys/fs/cgroup") if cgroup and cgroup in path]


def test_creating_and_destroying_leaves_the_servers_descriptors_and_children_as_they_were(host_server, user):
    def held():
        pooled = pooled_guests(host_server.data_dir)
        proc = Path(f"/proc/{host_server.process.pid}")
        targets = read_each(proc / "fd", os.readlink)
        # The database's pool may open one more connection at any time.
        descriptors = [name for name in targets if Path(name).parent != host_server.data_dir]
        children = "".join(read_each(proc / "task", lambda task: (task / "children").read_text()))
        return len(descriptors) - len(pooled), children

    host_server.create().destroy()
    before, _ = held()
    for _ in range(200 if user == LEVELS[0] else 20):
        host_server.create().destroy()

    wait_for(lambda: held() <= (before, ""))
    assert not list(host_server.data_dir.glob("local/sandboxes/*"))
