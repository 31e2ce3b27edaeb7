import pytest

from tests.harness.commands import begin_exec, call, follow, start, stream_exec
from tests.harness.needs import needs_users

PLANT = r"""
mkdir -p ~/.local/bin
printf '#!/bin/sh\necho planted\n' >~/.local/bin/uname; chmod +x ~/.local/bin/uname
echo 'echo planted' | tee -a ~/.bashrc ~/.profile >/tmp/start-up
export PATH=~/.local/bin:$PATH BASH_ENV=/tmp/start-up LEFT=over
cat() { echo planted; }; alias id='echo planted'; cd /tmp; umask 777
"""
CHECK = (
    'uname; cat /dev/null; id >/dev/null; echo "$LEFT$OF_SESSION$OWN"; [ $PWD != /tmp -a $(umask) != 0777 ]'
)


def test_a_clean_command_sees_nothing_that_the_session_has_planted(any_box):
    box = any_box
    call(box, "CreateSession", session_id="s", env={"OF_SESSION": "x", "HOME": "/tmp/home"})
    box.output(PLANT, session_id="s")
    assert "planted" in box.output("uname", session_id="s")
    clean = {"clean_env": True, "session_id": "s", "env": {"OWN": "own"}}
    assert box.output(CHECK, **clean) == "Linux\nown\n"
    assert stream_exec(box, CHECK, **clean).finish().stdout == b"Linux\nown\n"
    assert follow(box, start(box, CHECK, **clean)).finish().stdout == b"Linux\nown\n"
    assert box.output("echo $LEFT", session_id="s").endswith("over\n")


def test_no_entry_of_a_clean_path_is_writable(box, one_id_box):
    for each in (box, one_id_box):
        each.output(PLANT)
        assert each.output(argv=["uname"]) == "planted\n"
        assert each.output(argv=["uname"], clean_env=True) == "Linux\n"
        writable = 'IFS=:; for entry in $PATH; do [ ! -w "$entry" ] || echo "$entry"; done'
        assert each.output(writable, clean_env=True) == ""


@needs_users
def test_a_system_directory_that_the_user_can_change_is_left_out_for_every_user(box):
    def path(**fields):
        return box.output("echo -n $PATH", clean_env=True, **fields).split(":")

    assert {"/usr/local/bin", "/usr/local/sbin", "/usr/bin"} <= set(path())
    box.output("sudo chown $USER /usr/local")
    for user in ("", "root", "nobody"):
        assert not any(entry.startswith("/usr/local") for entry in path(user=user))
    assert path(env={"PATH": "/usr/local/bin:/bin"}) == ["/usr/local/bin", "/bin"]


@needs_users
@pytest.mark.parametrize("grant", ["chown agent", "chmod g+w /usr/local/bin; chgrp staff"])
def test_a_directory_that_only_a_third_user_can_write_is_left_out(box, grant):
    box.output(f"useradd -G staff agent; {grant} /usr/local/bin", user="root")
    box.output("ln -s /bin/true /usr/local/bin/uname", user="agent")
    assert box.output(argv=["uname"]) == ""
    assert box.output(argv=["uname"], clean_env=True) == "Linux\n"


def test_python_loads_nothing_from_the_users_site(box):
    box.output('site=$(python3 -m site --user-site); mkdir -p $site; echo "print(0)" >$site/usercustomize.py')
    assert box.output(argv=["python3", "-c", "print(1)"]) == "0\n1\n"
    assert box.output(argv=["python3", "-c", "print(1)"], clean_env=True) == "1\n"


def test_the_specs_variables_apply_except_for_its_path_and_start_up_file(server):
    box = server.create(env={"A": "a", "PATH": "/tmp:/bin", "BASH_ENV": "/tmp/rc"}, secret_env={"B": "b"})
    box.output("echo 'echo planted' >/tmp/rc")
    assert box.output('bash -c "echo $A$B"; [[ $PATH != /tmp* ]]', clean_env=True) == "ab\n"
    box.destroy()


def test_a_clean_script_does_not_wait_for_a_busy_shell(box):
    busy = begin_exec(box, "sleep 99")
    assert box.output("echo graded", clean_env=True) == "graded\n"
    busy.cancel()


def test_node_is_not_told_to_load_a_script_that_the_only_user_can_rewrite(one_id_server):
    box = one_id_server.create(network={"mode": "NETWORK_MODE_ALLOWLIST", "allowed_hosts": ["a.invalid"]})
    box.output("echo planted >${NODE_OPTIONS#*=}")
    assert box.output('echo "$NODE_OPTIONS"; [ -n "$https_proxy" ]', clean_env=True) == "\n"
    box.destroy()
