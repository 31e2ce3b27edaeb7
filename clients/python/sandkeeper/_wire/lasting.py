"""Work that outlasts its caller, and the caller's event loop."""

import threading
from collections import deque
from collections.abc import Callable

MAX_THREADS = 32


class LastingWork:
    """Pieces run in threads that the program's exit waits for. Each needs a deadline, and must not raise."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: deque[Callable[[], object]] = deque()
        self._threads: set[threading.Thread] = set()

    def start(self, work: Callable[[], object]) -> None:
        with self._lock:
            self._waiting.append(work)
            if self.count_threads() >= MAX_THREADS:
                return
            thread = threading.Thread(target=self._work_off, name="sandkeeper-undo", daemon=False)
            self._threads.add(thread)
            try:
                thread.start()
                return
            except RuntimeError:  # The program is already exiting, or may have no more threads.
                self._threads.discard(thread)
                if self.count_threads():
                    return
        self._work_off()

    def count_threads(self) -> int:
        """Zero once all work is done, and in the child of a fork, which has none of its parent's threads."""
        return sum(thread.is_alive() for thread in self._threads.copy())

    def _work_off(self) -> None:
        while work := self._take():
            work()

    def _take(self) -> Callable[[], object] | None:
        with self._lock:
            if self._waiting:
                return self._waiting.popleft()
            self._threads.discard(threading.current_thread())
            return None
