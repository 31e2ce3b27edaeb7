import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import sandkeeper_server
from sandkeeper_guest.runtime import libc

FREE_IN_A_THREAD = """
import threading
from sandkeeper_guest.runtime import libc

def resident_kib():
    return int(dict(line.split(":") for line in open("/proc/self/status"))["RssAnon"].split()[0])

libc.share_one_heap()
bytearray(30 << 20)  # From now on, glibc keeps smaller blocks than this in its heaps.
before = resident_kib()
thread = threading.Thread(target=bytearray, args=[20 << 20])
thread.start()
thread.join()
libc.trim_heap()
print(resident_kib() - before)
"""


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


def test_what_a_thread_has_freed_goes_back_to_the_kernel():
    assert int(subprocess.check_output([sys.executable, "-c", FREE_IN_A_THREAD])) < 5 << 10
