import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

import sandkeeper_server
from sandkeeper_guest.runtime import libc


def test_a_pidfd_signals_its_process_and_no_later_one():
    with subprocess.Popen(["sleep", "999"]) as process, open(libc.pidfd_open(process.pid)) as handle:
        libc.pidfd_send_signal(handle.fileno(), signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
        with pytest.raises(ProcessLookupError):
            libc.pidfd_send_signal(handle.fileno(), signal.SIGKILL)


def test_a_memory_file_is_not_inherited():
    with open(libc.memfd_create("test")) as file:
        assert not os.get_inheritable(file.fileno())


def test_nothing_relies_on_what_condas_python_lacks():
    sources = Path(sandkeeper_server.__file__).parents[1].rglob("*.py")
    lacking = re.compile(r"\b(os|signal)\.(pidfd_\w+|memfd_create)\(")
    assert [path.name for path in sources if lacking.search(path.read_text())] == []
