"""Passing on the output of many processes, line by line, each line under its process's role."""

import contextlib
import os
import re
import selectors
import threading
from dataclasses import dataclass
from typing import IO

_LONGEST_LINE = 2**20
# A progress bar ends its lines with a carriage return alone.
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")


@dataclass
class _Stream:
    """One pipe from a child, and the part of a line that has come so far."""

    pipe: IO[bytes]
    prefix: bytes
    target: int
    rest: bytes = b""


class Output:
    """Copies the children's output to ours on a thread, with its role before each line."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def follow(self, pipe: IO[bytes], role: str, target: int) -> None:
        stream = _Stream(pipe, f"[{role}] ".encode(), target)
        self._selector.register(pipe, selectors.EVENT_READ, stream)

    def close(self) -> None:
        """Pass on what has been written so far."""
        self._is_closing = True
        self._thread.join()
        for key in list(self._selector.get_map().values()):
            self._end(key.data)
        self._selector.close()

    def _run(self) -> None:
        while True:
            is_last = self._is_closing
            if not (ready := self._selector.select(0 if is_last else 0.1)) and is_last:
                return
            for key, _ in ready:
                self._read(key.data)

    def _read(self, stream: _Stream) -> None:
        if not (data := os.read(stream.pipe.fileno(), _LONGEST_LINE)):
            return self._end(stream)
        data = stream.rest + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        lines, stream.rest = _LINE.findall(data, 0, end), data[end:]
        if len(stream.rest) >= _LONGEST_LINE:
            lines, stream.rest = [*lines, stream.rest + b"\n"], b""
        _write(stream, lines)

    def _end(self, stream: _Stream) -> None:
        _write(stream, [stream.rest + b"\n"] if stream.rest else [])
        self._selector.unregister(stream.pipe)
        stream.pipe.close()


def _write(stream: _Stream, lines: list[bytes]) -> None:
    # If nobody reads our output any more, as after `| head`, the job still goes on.
    with contextlib.suppress(OSError), open(stream.target, "wb", closefd=False) as target:
        target.write(b"".join(stream.prefix + line for line in lines))
