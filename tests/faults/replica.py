"""One server of a run, which is killed and started again."""

import subprocess
import threading
import time


class Replica:
    def __init__(self, number, server):
        self.number, self.server = number, server
        self.address = server.settings["listen"]
        self.serving = threading.Event()
        self._quickest_start = float("inf")

    def start(self):
        began = time.monotonic()
        self.server.start()
        self._quickest_start = min(self._quickest_start, time.monotonic() - began)
        self.serving.set()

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
