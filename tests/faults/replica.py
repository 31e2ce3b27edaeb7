"""One server of a run, which is killed and started again."""

import re
import subprocess
import threading
import time

from tests.harness.waiting import wait_for

_DATABASE_IS_AWAY = "cannot (open the|use its) database"


class Replica:
    def __init__(self, number, server):
        self.number, self.server = number, server
        self.address = server.settings["listen"]
        self.serving = threading.Event()
        self._quickest_start = float("inf")

    def start(self):
        wait_for(self._try_to_start)
        self.serving.set()

    def require_alive(self):
        """Waits while it is being started again."""
        self.serving.wait()
        code = self.server.process.poll()
        assert code is None or not self.serving.is_set(), f"server {self.number} has ended with code {code}"

    def _try_to_start(self):
        """A server that cannot reach its database exits, and leaves it to its supervisor to try again."""
        began = time.monotonic()
        try:
            self.server.start()
        except AssertionError:
            self.server.process.communicate()
            if not re.search(_DATABASE_IS_AWAY, self.server.log().rpartition("}\n")[2]):
                raise
            return False
        self._quickest_start = min(self._quickest_start, time.monotonic() - began)
        return True

    def kill(self):
        self.serving.clear()
        self.server.kill()

    def start_and_kill(self, share):
        """Kills it after that share of the time that a start takes."""
        server = self.server
        with server.log_path.open("ab") as log:
            process = subprocess.Popen(server.command, env=server.environment(), stdout=log, stderr=log)
            time.sleep(self._quickest_start * share)
            process.kill()
            process.wait()
