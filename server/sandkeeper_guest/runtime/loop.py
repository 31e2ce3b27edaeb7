"""The guest's one event loop: coroutines over epoll. Importing asyncio would triple a sandbox's start.

A task waits on a `Future`, and everything else is built on that. Cancelling a task raises `Cancelled`
once, at its current or next wait, and leaves what it waited for alone. Readiness is a hint: descriptors
are non-blocking, and a read after a wake-up may still raise `BlockingIOError`.
"""

from __future__ import annotations

import os
import select
import sys
from _heapq import heapify, heappop, heappush
from time import monotonic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Coroutine, Generator
    from typing import Any, Generic, TypeVar

    T = TypeVar("T")
    Callback = Callable[[], object]
else:
    T = None

    class Generic:
        __slots__ = ()

        def __class_getitem__(cls, _):
            return cls


_LONGEST_POLL = 3600.0

_epoll: select.epoll | None = None
_ready: list[Callback] = []
_timers: list[Timer] = []
_readers: dict[int, Callback] = {}
_writers: dict[int, Callback] = {}
_masks: dict[int, int] = {}
_running: Task[Any]


class Cancelled(BaseException):
    pass


class Future(Generic[T]):
    """A result to come. Any number of tasks may await it. The first result or failure stands."""

    __slots__ = ("_callbacks", "_error", "_value", "done")
    _value: T

    def __init__(self) -> None:
        self.done = False
        self._error: BaseException | None = None
        self._callbacks: list[Callback] = []

    def resolve(self, value: T) -> None:
        if not self.done:
            self._value = value
            self._finish()

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self._error = error
            self._finish()

    def result(self) -> T:
        if self._error is not None:
            raise self._error
        return self._value

    def when_done(self, callback: Callback) -> None:
        (_ready if self.done else self._callbacks).append(callback)

    def _finish(self) -> None:
        self.done = True
        _ready.extend(self._callbacks)
        self._callbacks.clear()

    def __await__(self) -> Generator[Future[T], None, T]:
        if not self.done:
            yield self
        return self.result()


class Task(Future[T]):
    """Made by `spawn`. A failure that nobody is waiting for is printed to the boot output."""

    __slots__ = ("_awaited", "_coroutine", "_interrupts")

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        super().__init__()
        self._coroutine = coroutine
        self._awaited: Future[Any] | None = None
        self._interrupts: list[Cancelled] = []
        _ready.append(self._step)

    def cancel(self) -> None:
        """A task that has not begun never does, so its `finally` blocks do not run either."""
        self._interrupt(Cancelled())

    def _interrupt(self, interrupt: Cancelled) -> None:
        if self.done:
            return
        self._interrupts.append(interrupt)
        awaited, self._awaited = self._awaited, None
        if awaited is not None and not awaited.done:
            awaited._callbacks.remove(self._step)
            _ready.append(self._step)

    def _step(self) -> None:
        global _running
        _running, self._awaited = self, None
        try:
            if self._interrupts:
                awaited = self._coroutine.throw(self._interrupts.pop(0))
            else:
                awaited = self._coroutine.send(None)
        except StopIteration as stop:
            self.resolve(stop.value)
        except Cancelled:
            # A fresh one, so that the task does not keep its dead frames alive.
            self.fail(Cancelled())
        except Exception as error:
            if not self._callbacks:
                report(error)
            self.fail(error)
        else:
            if self._interrupts:
                _ready.append(self._step)
            else:
                self._awaited = awaited
                awaited.when_done(self._step)


class Signal:
    """Tells tasks that something changed: `while not condition: await signal.wait()`."""

    __slots__ = ("_next",)

    def __init__(self) -> None:
        self._next: Future[None] | None = None

    def wait(self) -> Future[None]:
        if self._next is None:
            self._next = Future()
        return self._next

    def notify(self) -> None:
        if self._next is not None:
            self._next.resolve(None)
            self._next = None


class Timer:
    """Made by `call_later`."""

    __slots__ = ("callback", "when")
    _cancellations = 0

    def __init__(self, when: float, callback: Callback) -> None:
        self.when = when
        self.callback: Callback | None = callback

    def __lt__(self, other: Timer) -> bool:
        return self.when < other.when

    def cancel(self) -> None:
        self.callback = None
        # Most timers are cancelled long before they are due, so the heap is cleared of them now and then.
        Timer._cancellations += 1
        if Timer._cancellations > 64 + len(_timers) // 2:
            Timer._cancellations = 0
            _timers[:] = [timer for timer in _timers if timer.callback]
            heapify(_timers)


class timeout:
    """`with timeout(seconds):` cancels the block and raises `TimeoutError`. None is no limit."""

    __slots__ = ("_interrupt", "_seconds", "_task", "_timer")

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds
        self._interrupt: Cancelled | None = None

    def __enter__(self) -> None:
        self._task = _running
        self._timer = None if self._seconds is None else call_later(self._seconds, self._expire)

    def _expire(self) -> None:
        self._interrupt = Cancelled()
        self._task._interrupt(self._interrupt)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._interrupt in self._task._interrupts:
            self._task._interrupts.remove(self._interrupt)
        if error is not None and error is self._interrupt:
            raise TimeoutError from None


def spawn(coroutine: Coroutine[Any, Any, T]) -> Task[T]:
    return Task(coroutine)


def call_soon(callback: Callback) -> None:
    _ready.append(callback)


def call_later(seconds: float, callback: Callback) -> Timer:
    timer = Timer(monotonic() + seconds, callback)
    heappush(_timers, timer)
    return timer


async def sleep(seconds: float) -> None:
    """`sleep(0)` lets everything else that is ready run, descriptors included."""
    woken: Future[None] = Future()
    timer = call_later(seconds, lambda: woken.resolve(None))
    try:
        await woken
    finally:
        timer.cancel()


def on_readable(fd: int, callback: Callback | None) -> None:
    """Call back at every turn in which `fd` is readable or hung up, until None replaces the callback."""
    _watch(_readers, fd, callback)


def on_writable(fd: int, callback: Callback | None) -> None:
    _watch(_writers, fd, callback)


async def readable(fd: int) -> None:
    """A descriptor has one reader and one writer at a time."""
    await _until_ready(_readers, fd)


async def writable(fd: int) -> None:
    await _until_ready(_writers, fd)


async def read(fd: int, size: int) -> bytes:
    """Always waits for a turn of the loop, so that a descriptor that is never empty starves nobody."""
    while True:
        await readable(fd)
        try:
            return os.read(fd, size)
        except BlockingIOError:
            pass


async def write(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            await writable(fd)


def forget(fd: int) -> None:
    """Stop watching `fd`, which must precede closing it. Cancel a task that waits on it: it is not woken."""
    _watch(_readers, fd, None)
    _watch(_writers, fd, None)


def close(fd: int) -> None:
    forget(fd)
    os.close(fd)


def report(error: BaseException) -> None:
    sys.excepthook(type(error), error, error.__traceback__)


def run(main: Coroutine[Any, Any, T]) -> T:
    task = spawn(main)
    task.when_done(lambda: None)
    while not task.done:
        _poll()
        # A second round lets a task that the first one made or woke answer without another poll.
        for _ in range(2):
            batch = _ready[:]
            _ready.clear()
            for callback in batch:
                _call(callback)
    return task.result()


def _poller() -> select.epoll:
    """Made on first use, because processes forked after the import would otherwise share it."""
    global _epoll
    if _epoll is None:
        _epoll = select.epoll()
    return _epoll


def _poll() -> None:
    while _timers and _timers[0].callback is None:
        heappop(_timers)
    wait = min(max(0.0, _timers[0].when - monotonic()), _LONGEST_POLL) if _timers else None
    for fd, events in _poller().poll(0 if _ready else wait, 64):
        if events & ~select.EPOLLOUT:
            _call(_readers.get(fd))
        if events & ~select.EPOLLIN:
            _call(_writers.get(fd))
    now = monotonic()
    while _timers and _timers[0].when <= now:
        _call(heappop(_timers).callback)


def _call(callback: Callback | None) -> None:
    try:
        if callback is not None:
            callback()
    except Exception as error:
        report(error)


def _watch(callbacks: dict[int, Callback], fd: int, callback: Callback | None) -> None:
    if callback is None:
        callbacks.pop(fd, None)
    else:
        callbacks[fd] = callback
    mask = (select.EPOLLIN if fd in _readers else 0) | (select.EPOLLOUT if fd in _writers else 0)
    previous = _masks.pop(fd, 0)
    if mask and not previous:
        _poller().register(fd, mask)
    elif previous and not mask:
        _poller().unregister(fd)
    elif mask != previous:
        _poller().modify(fd, mask)
    if mask:
        _masks[fd] = mask


async def _until_ready(callbacks: dict[int, Callback], fd: int) -> None:
    ready: Future[None] = Future()

    def wake() -> None:
        ready.resolve(None)

    try:
        _watch(callbacks, fd, wake)
        await ready
    finally:
        # The descriptor may have been closed meanwhile, and its number given to another.
        if callbacks.get(fd) is wake:
            _watch(callbacks, fd, None)
