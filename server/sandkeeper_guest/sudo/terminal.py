"""Joins the caller's terminal to a new one for the command, as Debian's sudo does.

A terminal controls only one process session, and the command is in another than its caller.
"""

from __future__ import annotations

import fcntl
import os
import termios

_CHUNK_BYTES = 64 << 10
_LAST_CHUNKS = 64
_INPUT_MODES, _OUTPUT_MODES, _LOCAL_MODES, _CHARACTERS = 0, 1, 3, 6


class Terminal:
    """Output is always relayed. What is typed is relayed only between `capture` and `release`."""

    def __init__(self) -> None:
        """Raises `OSError` if the caller has no terminal."""
        self._outer = os.open("/dev/tty", os.O_RDWR)
        self._master, self.inner = os.openpty()
        os.set_blocking(self._master, False)
        self._modes = termios.tcgetattr(self._outer)
        self._typed = b""
        self._hung_up = False
        self.captured = False
        modes = self._modes.copy()
        if not self.in_foreground:
            # The caller's modes are those of whatever is in the foreground, such as a shell's line editor.
            modes = termios.tcgetattr(self.inner)
        termios.tcsetattr(self.inner, termios.TCSANOW, modes)
        self.copy_size()

    @property
    def in_foreground(self) -> bool:
        return self.is_callers(self._outer) and os.tcgetpgrp(self._outer) == os.getpgrp()

    @staticmethod
    def is_callers(fd: int) -> bool:
        try:
            os.tcgetpgrp(fd)
        except OSError:
            return False
        return True

    def copy_size(self) -> None:
        if self.is_callers(self._outer):
            fcntl.ioctl(
                self._master, termios.TIOCSWINSZ, fcntl.ioctl(self._outer, termios.TIOCGWINSZ, bytes(8))
            )

    def capture(self) -> None:
        """Pass every key on as it is, Ctrl-C included: the command's terminal gives it its meaning."""
        if self.captured or not self.in_foreground:
            return
        self._modes = termios.tcgetattr(self._outer)
        raw = termios.tcgetattr(self._outer)
        raw[_INPUT_MODES] &= ~(termios.ICRNL | termios.INLCR | termios.IGNCR | termios.IXON)
        raw[_OUTPUT_MODES] &= ~termios.OPOST
        raw[_LOCAL_MODES] &= ~(termios.ECHO | termios.ICANON | termios.ISIG | termios.IEXTEN)
        raw[_CHARACTERS][termios.VMIN], raw[_CHARACTERS][termios.VTIME] = 1, 0
        self._take_whole_lines()
        termios.tcsetattr(self._outer, termios.TCSADRAIN, raw)
        self.captured = True

    def release(self) -> None:
        if self.captured and self.is_callers(self._outer):
            termios.tcsetattr(self._outer, termios.TCSADRAIN, self._modes)
        self.captured = False

    def waits_for(self) -> tuple[list[int], list[int]]:
        """The descriptors to read and to write."""
        if self._hung_up:
            return [], []
        if self._typed:
            return [self._master], [self._master]
        return [self._master, self._outer] if self.captured else [self._master], []

    def relay(self, readable: list[int]) -> None:
        try:
            if self._master in readable:
                self._show_output()
            if self._outer in readable:
                self._typed = os.read(self._outer, _CHUNK_BYTES)
                if not self._typed:
                    raise EOFError
            if self._typed:
                self._typed = self._typed[os.write(self._master, self._typed) :]
        except BlockingIOError:
            pass
        except (OSError, EOFError):
            self._hung_up = True
            os.close(self._master)

    def finish(self) -> None:
        """Show the last output and give the terminal back. A job that writes on cannot hold this up."""
        try:
            for _ in range(0 if self._hung_up else _LAST_CHUNKS):
                self._show_output()
        except OSError:
            pass
        self.release()

    def _take_whole_lines(self) -> None:
        """What was typed ahead is read before the modes change, which would turn a Ctrl-D into a NUL."""
        os.set_blocking(self._outer, False)
        try:
            while self._modes[_LOCAL_MODES] & termios.ICANON and len(self._typed) < _CHUNK_BYTES:
                line = os.read(self._outer, _CHUNK_BYTES)
                self._typed += line if line.endswith(b"\n") else line + self._modes[_CHARACTERS][termios.VEOF]
        except BlockingIOError:
            pass
        finally:
            os.set_blocking(self._outer, True)

    def _show_output(self) -> None:
        data = os.read(self._master, _CHUNK_BYTES)
        if not self.captured and self._modes[_OUTPUT_MODES] & termios.OPOST:
            data = data.replace(b"\r\n", b"\n")  # The caller's terminal adds the return again.
        while data:
            data = data[os.write(self._outer, data) :]
