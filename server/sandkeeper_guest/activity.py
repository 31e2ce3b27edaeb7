"""What keeps a sandbox awake. Finding it idle and refusing new work are one step, so no command is lost."""

from __future__ import annotations

from time import monotonic

from sandkeeper_guest.errors import Draining

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class Hold:
    """Lasts until `release`, which may be repeated, or to the end of a `with` block."""

    __slots__ = ("_on_release",)

    def __init__(self, on_release: Callable[[], None]) -> None:
        self._on_release: Callable[[], None] | None = on_release

    def release(self) -> None:
        on_release, self._on_release = self._on_release, None
        if on_release is not None:
            on_release()

    def __enter__(self) -> Hold:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Activity:
    def __init__(self) -> None:
        self.draining = False
        self.drains = 0
        """How many requests to drain it has granted, those that found it drained included."""
        self.holds = 0
        self.followers = 0
        self.has_worked = False
        self.before_first_work: Callable[[], None] | None = None
        self._last = monotonic()

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self.holds else monotonic() - self._last

    def touch(self) -> None:
        self._last = monotonic()

    def admit(self) -> None:
        """Count a moment of activity, or raise `Draining`. Call it before the work has any effect."""
        if self.draining:
            raise Draining
        if not self.has_worked:
            self.has_worked = True
            if self.before_first_work:
                self.before_first_work()
        self.touch()

    def hold(self, *, passive: bool = False) -> Hold:
        """As `admit`, for work that lasts: a command, a transfer, a connection.

        Work that is `passive` is refused in the same way, but a stop does not wait for it.
        """
        if passive and not self.draining:
            return Hold(lambda: None)
        self.admit()
        self.holds += 1
        return Hold(self._release)

    def follow(self, *, passive: bool = False) -> Hold:
        """Somebody is attached but doing nothing, as a log follower or an idle terminal. Never refused."""
        if passive:
            return Hold(lambda: None)
        self.followers += 1
        return Hold(self._unfollow)

    def drain(self, if_idle_for: float | None) -> bool:
        if if_idle_for is None or (not self.holds and self.idle_seconds >= if_idle_for):
            self.draining = True
            self.drains += 1
        return self.draining

    def _release(self) -> None:
        self.holds -= 1
        self.touch()

    def _unfollow(self) -> None:
        self.followers -= 1
