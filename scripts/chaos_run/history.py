"""What each client attempted and what came of it, in a file that outlasts the client."""

import json
import logging
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import rl_transport as rt

OK, REFUSED, UNKNOWN = "ok", "refused", "unknown"
INTERRUPTED = "Interrupted"
"""The `error` of a call that ended with the KeyboardInterrupt of a SIGINT."""
DAMAGED = "DAMAGED"
"""The `level` of a note whose text is the label of a version that a reader has found damaged."""
DAMAGE = "piece of weights damaged"
"""The fault that explains one such note."""
LAUNCHES = "launches"
"""The stream whose calls are a trainer's begin, publish and take, and a worker's load."""
SERVICE = "service"
DROPPED = "dropped"
"""The `error` of a call whose server is said to have dropped it without an answer."""
OTHER_HOST = "other-host"
"""Beside the journals, the shared-memory directory of the clients that stand for another host."""


@dataclass
class Call:
    """Mostly a write, read or ack. One whose client was killed meanwhile stays `UNKNOWN`."""

    client: str
    op: str
    stream: str
    ids: list[int] = field(default_factory=list)
    sums: list[int] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)
    """What the object calls the first so many of `ids`."""
    outcome: str = UNKNOWN
    stored: int = 0
    """How many of the first `ids` a write has confirmed although it raised."""
    asked: int = 0
    parts: list[int] = field(default_factory=list)
    """The identity that each layer of a set of weights bears. For a take, the launch that each
    rollout names, while `ids` has the load that each was made after."""
    launch: int = 0
    """That of the trainer which calls, or of the weights that a worker has after its load."""
    vias: dict[str, int] = field(default_factory=dict)
    error: str = ""
    started: float = 0.0
    ended: float = 0.0


@dataclass
class Note:
    """A line of the library's log, or the traceback of a client that crashed."""

    client: str
    level: str
    text: str
    at: float = 0.0


@dataclass
class History:
    calls: list[Call] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    faults: dict[str, int] = field(default_factory=dict)
    pauses: list[str] = field(default_factory=list)
    """A client's name for each time that it was paused past its heartbeat."""
    hangs: list[str] = field(default_factory=list)
    stats: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By stream, after draining."""
    leftovers: list[str] = field(default_factory=list)


class Journal(logging.Handler):
    """Each line is one unbuffered write, so a kill loses nothing that the client has acted on."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def _line(self, **fields: Any) -> None:
        os.write(self._file, json.dumps(fields, separators=(",", ":")).encode() + b"\n")

    def attempt(self, op: str, stream: str, **fields: Any) -> None:
        self._line(op=op, stream=stream, started=time.monotonic(), **fields)

    def outcome(self, outcome: str, **fields: Any) -> None:
        """Of the latest attempt or, with `calls`, of that many. `back` passes over later ones."""
        self._line(outcome=outcome, ended=time.monotonic(), **fields)

    def note(self, level: str, text: str) -> None:
        self._line(level=level, text=text, at=time.monotonic())

    def handle(self, record: logging.LogRecord) -> bool:
        """One write needs no lock, and an interrupt while logging could leave one held."""
        self.emit(record)
        return True

    def emit(self, record: logging.LogRecord) -> None:
        """If another exception is on its way out of a block, a failure to close is only logged.
        That exception leaves the block's writes in doubt, so a fault may explain the failure."""
        text = self.format(record)
        is_explained = text.startswith("while closing a writer") and any(
            isinstance(each, rt.Unavailable | rt.Full | rt.Timeout) for each in record.args or ()
        )
        self.note("WARNING" if is_explained else record.levelname, text)


def read_journals(directory: Path, history: History) -> None:
    for path in sorted(directory.glob("*.jsonl")):
        for line in path.read_text().split("\n")[:-1]:  # a kill may have cut the last one short
            fields = json.loads(line)
            if "op" in fields:
                history.calls.append(Call(path.stem, **fields))
            elif "outcome" in fields:
                end = len(history.calls) - fields.pop("back", 0)
                for call in history.calls[end - fields.pop("calls", 1) : end]:
                    vars(call).update(fields)
            else:
                history.notes.append(Note(path.stem, **fields))
