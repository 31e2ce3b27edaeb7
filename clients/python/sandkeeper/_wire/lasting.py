"""Work that outlasts its caller, and the caller's event loop."""

import threading
from collections.abc import Callable


class LastingWork:
    """Each piece runs in a thread that the program's exit waits for, so it needs a deadline of its own."""

    def __init__(self) -> None:
        self._unfinished: set[threading.Event] = set()

    def start(self, work: Callable[[], object]) -> None:
        finished = threading.Event()

        def run() -> None:
            try:
                work()
            finally:
                self._unfinished.discard(finished)
                finished.set()

        self._unfinished.add(finished)
        try:
            threading.Thread(target=run, name="sandkeeper-undo", daemon=False).start()
        except RuntimeError:  # The program is already exiting, or may have no more threads.
            run()
        except BaseException:  # After an interrupt the thread may not exist, so nobody may wait for it.
            self._unfinished.discard(finished)
            raise

    def wait(self) -> None:
        for finished in self._unfinished.copy():
            finished.wait()
