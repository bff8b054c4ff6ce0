"""Passing on the output of many processes, line by line, each line under its process's name."""

import contextlib
import math
import os
import re
import select
import selectors
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import IO

_LONGEST_LINE = 2**20
_TAIL_BYTES = 2**14
_PIECE_BYTES, _MOST_PIECES = 2**16, 16
_STALLED_SECONDS, _CLOSING_SECONDS = 2.0, 5.0
# A progress bar ends its lines with a carriage return alone.
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")


def _own_line(message: str) -> bytes:
    return f"[launch] {message}\n".encode(errors="backslashreplace")


def say(message: str) -> None:
    """For the times before and after an `Output`. It gives up if nobody reads."""
    with contextlib.suppress(OSError):
        if select.select([], [2], [], _STALLED_SECONDS)[1]:
            os.write(2, _own_line(message))


@dataclass
class Stream:
    """One pipe from a child, the part of a line that has come so far, and the latest bytes."""

    pipe: IO[bytes]
    prefix: bytes
    target: int
    rest: bytes = b""
    tail: bytes = b""


class Output:
    """Copies the children's output to ours, with a name before each line.

    One thread reads and another writes, so a reader that has stalled holds up only the children.
    """

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._reading = threading.Lock()
        self._unwritten: deque[tuple[int, bytes]] = deque()
        self._has_work = threading.Event()
        self._hurried_at = self._closed_at = self._writing_since = math.inf
        self._reader = threading.Thread(target=self._read_all, daemon=True)
        self._writer = threading.Thread(target=self._write_all, daemon=True)
        self._reader.start()
        self._writer.start()

    def follow(self, pipe: IO[bytes], name: str, target: int) -> Stream:
        os.set_blocking(pipe.fileno(), False)
        stream = Stream(pipe, f"[{name}] ".encode(), target)
        self._selector.register(pipe, selectors.EVENT_READ, stream)
        return stream

    def say(self, message: str) -> None:
        """It neither waits nor takes a lock, so a signal handler may call it."""
        self._unwritten.append((2, _own_line(message)))

    def last_words(self, stream: Stream) -> str:
        """The end of what a process that has exited wrote there."""
        self._read(stream)
        return stream.tail.decode(errors="replace")

    def hurry(self) -> None:
        """The job must end, so from now on output that nobody reads is dropped."""
        self._hurried_at = min(self._hurried_at, time.monotonic())

    def close(self) -> None:
        """Pass on what has been written so far."""
        self._closed_at = time.monotonic()
        self._reader.join()
        self._has_work.set()
        while self._writer.is_alive() and not self._has_given_up():
            self._writer.join(0.05)

    def _has_given_up(self) -> bool:
        now = time.monotonic()
        return (
            now > max(self._hurried_at, self._writing_since) + _STALLED_SECONDS
            or now > max(self._hurried_at, self._closed_at) + _CLOSING_SECONDS
        )

    def _read_all(self) -> None:
        while self._closed_at == math.inf:
            self._read_ready(0.1)
        while self._read_ready(0) and not self._has_given_up():
            pass
        for key in list(self._selector.get_map().values()):
            self._end(key.data)
        self._selector.close()

    def _read_ready(self, timeout: float) -> bool:
        for key, _ in (ready := self._selector.select(timeout)):
            while len(self._unwritten) > _MOST_PIECES and not self._has_given_up():
                time.sleep(0.002)
            self._read(key.data)
        return bool(ready)

    def _read(self, stream: Stream) -> None:
        with self._reading, contextlib.suppress(BlockingIOError):
            if stream.pipe.closed:
                return
            if not (data := os.read(stream.pipe.fileno(), _LONGEST_LINE)):
                return self._end(stream)
            stream.tail = (stream.tail + data)[-_TAIL_BYTES:]
            data = stream.rest + data
            end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            lines, stream.rest = _LINE.findall(data, 0, end), data[end:]
            if len(stream.rest) >= _LONGEST_LINE:
                lines, stream.rest = [*lines, stream.rest + b"\n"], b""
            self._pass_on(stream, lines)

    def _end(self, stream: Stream) -> None:
        self._pass_on(stream, [stream.rest + b"\n"] if stream.rest else [])
        self._selector.unregister(stream.pipe)
        stream.pipe.close()

    def _pass_on(self, stream: Stream, lines: list[bytes]) -> None:
        if lines and not (len(self._unwritten) > _MOST_PIECES and self._has_given_up()):
            self._unwritten.append((stream.target, stream.prefix + stream.prefix.join(lines)))
            self._has_work.set()

    def _write_all(self) -> None:
        while self._reader.is_alive() or self._unwritten:
            self._has_work.wait(0.1)
            self._has_work.clear()
            while self._unwritten:
                self._write(*self._unwritten.popleft())

    def _write(self, target: int, data: bytes) -> None:
        view = memoryview(data)
        # If our output has been closed, as after `| head`, the job still goes on.
        with contextlib.suppress(OSError):
            while view:
                self._writing_since = time.monotonic()
                select.select([], [target], [])  # whoever shares it may have made it non-blocking
                view = view[os.write(target, view[:_PIECE_BYTES]) :]
        self._writing_since = math.inf
