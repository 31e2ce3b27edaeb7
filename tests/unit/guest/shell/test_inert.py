import subprocess

import pytest

from sandkeeper_guest.shell.inert import sole_program


@pytest.mark.parametrize("script", ["echo hi", " git log --format='%h %s' *.py\n", "./run.sh -x=1 # note"])
def test_one_plain_command_is_recognised(script):
    assert sole_program(script.encode()) == script.split()[0].encode()


@pytest.mark.parametrize(
    "script",
    [
        "a=1",
        "a=1 ls",
        "ls; cd /",
        "ls\ncd /",
        "ls ${a:=1}",
        "ls &",
        "ls {fd}>f",
        "'cd' /",
        "\\cd /",
        "c? /",
        "cd\t/",
        "%1",
        "",
    ],
)
def test_what_could_change_the_shell_is_not(script):
    assert sole_program(script.encode()) == b""


def test_of_bashs_own_words_only_harmless_ones_pass():
    words = subprocess.check_output(["bash", "-c", "compgen -b -k"]).split()
    assert [word for word in words if sole_program(word)] == [b"echo", b"pwd", b"true"]
