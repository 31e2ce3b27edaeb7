import subprocess
import sys

# In a process of its own, since the guest takes over SIGCHLD.
_START_WITHOUT_A_WATCHDOG = """
import signal, sys
from sandkeeper_guest.runtime import loop
from sandkeeper_guest.runtime import users
from sandkeeper_guest.shell import shell
from sandkeeper_guest.runtime.processes import Processes

async def main():
    shell._FIRST_CHECK = 1000
    bash = shell.Shell(sys.argv[1], users.current(), lambda dump: print("dumped"))
    bash.start(Processes(), {}, b"")
    await bash.settle()
    print("ended" if bash.ended else "idle")
    bash.process.signal(signal.SIGKILL)

loop.run(main())
"""


def test_a_new_shell_is_ready_without_waiting_for_the_watchdog(tmp_path):
    argv = [sys.executable, "-c", _START_WITHOUT_A_WATCHDOG, tmp_path / "shell"]

    assert subprocess.check_output(argv, text=True).split() == ["dumped", "idle"]
