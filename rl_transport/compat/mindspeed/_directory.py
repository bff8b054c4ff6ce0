"""What a TransferQueue's clients share apart from rows: the topics' names, and the timers."""

import dataclasses
import math
import threading
import uuid

import rl_transport as rt
from rl_transport.compat._site import Site
from rl_transport.compat.mindspeed._board import Board
from rl_transport.compat.mindspeed._opening import open_table, per_process

BUILT_IN_TIMERS = ("put", "get", "put_prompt", "dispatch")

_Tallies = dict[str, tuple[float, int]]
"""For each timer its seconds, and how many additions they came in."""


class _Handles:
    """This process's tables of one directory, and its own totals of the timers."""

    def __init__(self, run: rt.Run, name: str) -> None:
        self.topics = open_table(run, f"manager/{name}/topics")
        # Each process logs its own running totals, so nobody has to read in order to add.
        self.timers = open_table(run, f"manager/{name}/timers")
        self.token = uuid.uuid4().hex
        self.totals: _Tallies = {}
        self.lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Directory:
    """A manager's topics and timers. It holds no connection, so it pickles."""

    site: Site
    name: str

    def exists(self) -> bool:
        return "started" in self._open().topics.metrics()

    def boards(self) -> dict[str, Board]:
        return {
            key.removeprefix("topic "): Board(self.site, name)
            for key, name in self._open().topics.metrics().items()
            if key.startswith("topic ") and name is not None
        }

    def enter(self, topic: str, board: Board | None) -> None:
        self._open().topics.log(f"topic {topic}", board and board.name)

    def reset(self) -> None:
        boards, topics = self.boards(), self._open().topics
        topics.log("started", True)
        for topic, board in boards.items():
            self.enter(topic, None)
            board.delete()
        self.zero_timers(forget=True)

    def add_time(self, name: str, seconds: float) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(f"a timer's name must be a string that is not empty, not {name!r}")
        if not math.isfinite(seconds):
            raise ValueError(f"seconds must be a finite number, not {seconds}")
        handles = self._open()
        with handles.lock:
            total, additions = handles.totals.get(name, (0.0, 0))
            handles.totals[name] = (total + seconds, additions + 1)
            handles.timers.log(f"{handles.token} {name}", handles.totals[name])

    def timings(self) -> dict[str, float]:
        totals, zeros = self._timers()
        found = dict.fromkeys(BUILT_IN_TIMERS, 0.0)
        for name, (total, additions) in totals.items():
            zero, forgotten = zeros.get(name, (0.0, 0))
            if additions > forgotten:
                found[name] = round(total - zero, 6)
        return found

    def zero_timers(self, *, forget: bool) -> None:
        """A forgotten timer is left out until somebody adds to it."""
        totals, zeros = self._timers()
        for name, (total, additions) in totals.items():
            forgotten = additions if forget else zeros.get(name, (0.0, 0))[1]
            self._open().timers.log(f"zero {name}", (total, forgotten))

    def _timers(self) -> tuple[_Tallies, _Tallies]:
        """Over all processes: now, and when each timer was last set to zero."""
        totals: _Tallies = {}
        zeros: _Tallies = {}
        for key, (seconds, additions) in self._open().timers.metrics().items():
            owner, _, name = key.partition(" ")
            tallies = zeros if owner == "zero" else totals
            before = tallies.get(name, (0.0, 0))
            tallies[name] = (before[0] + seconds, before[1] + additions)
        return totals, zeros

    def _open(self) -> _Handles:
        return per_process(self.site, self.name, _Handles)
