"""What each kind of object tells a run's status, its diagnosis and the commands that show them.

To give a kind a counter, call `count('name', n)` in one of its scripts, or return a value from
`stats` in its hooks.lua. That puts it into `stats()`, `Run.status()` and the metrics, as a gauge.
In the kind's status.py, list it in `totals` if it only grows, and in `noted` for the NOTE column.
"""

import enum
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, TypeAlias

from rl_transport._base.text import shown
from rl_transport._run.conditions import Data
from rl_transport._run.member import Member


class Topic(enum.IntEnum):
    """What a clause of the diagnosis is about, in the order in which they are said."""

    TRAINER_WAITS = enum.auto()
    WRITERS_WAIT = enum.auto()
    READERS_WAIT = enum.auto()
    ITEMS_HELD_UP = enum.auto()
    WORKERS_IN_TROUBLE = enum.auto()
    WORKERS_BEHIND = enum.auto()
    IDLE = enum.auto()
    """Said only if there is nothing else to say."""


Clause: TypeAlias = tuple[Topic, str]
Row: TypeAlias = dict[str, str]
"""A line of `rl-transport status`, as its cells by the titles of their columns."""
Sample: TypeAlias = tuple[str, dict[str, str], float]
"""A metric's name, labels and value."""


class Preview(NamedTuple):
    """A stored item for `peek`. Its value has a `StandIn` for each array."""

    via: str
    size: int
    value: Any


class ObjectStatus:
    """Interprets one object's entry in a run's status, which is itself only plain data.

    A kind registers a subclass in its status.py, as `class Name(ObjectStatus, kind="name")`, and
    overrides what is particular to it.
    """

    noun = ""
    """What messages call the object, if not by its kind."""
    item_noun = "item"
    part_noun = "group"
    """What PART is in a key of `stats()` of the form "name:PART"."""
    totals: tuple[str, ...] = ()
    """Its own keys of `stats()` that only grow, and so are counters in Prometheus."""
    noted: ClassVar[Mapping[str, str]] = {}
    """Keys of `stats()` that the NOTE column shows unless they are 0, with the words to follow."""
    outflow = "consumed"
    """The key of `stats()` that counts what readers have got."""
    stores_items = True
    """Whether the diagnosis counts its items among those that are stored."""
    role_titles: ClassVar[Mapping[str, str]] = {}
    """What a member is called for having a handle with one of these roles."""
    metric_help: ClassVar[Mapping[str, str]] = {}
    seat_numbers: tuple[str, ...] = ()
    """Numeric fields of a seat that are listed with its handle."""
    member_keys: tuple[str, ...] = ()
    """Dicts that every member has, and that `complete` fills in."""

    def __init_subclass__(cls, kind: str = "") -> None:
        if kind:
            STATUS_TYPES[kind] = cls

    def __init__(self, status: Data, entry: Data) -> None:
        self.status, self.entry = status, entry
        self.kind: str = entry["kind"]
        self.name: str = entry["name"]
        self.stats: Data = entry["stats"]
        self.title = f"{self.noun or self.kind} {shown(self.name)}"

    # Building the status.

    @staticmethod
    def read_seat(fields: dict[str, str], now: int) -> Data:
        """More to list with a handle, from the fields of its seat. `now` is in microseconds."""
        return {}

    @staticmethod
    def read_wait(fields: dict[str, str], now: int) -> Data:
        """The details of a wait that `waits` in the kind's hooks.lua has listed."""
        return {}

    def complete(self, contents: list[Any]) -> None:
        """Add to the status, once all objects are in it. `contents` comes from hooks.lua."""

    # Diagnosing.

    def is_pending(self, wait: Data) -> bool:
        """A seat's note of a wait lingers after the wait has ended. The counters may show that."""
        return True

    def pending_waits(self) -> list[Data]:
        return [wait for wait in self.entry["waits"] if self.is_pending(wait)]

    def clauses(self) -> Iterable[Clause]:
        return ()

    @staticmethod
    def run_clauses(status: Data) -> Iterable[Clause]:
        """What is said once for all objects of the kind."""
        return ()

    def who_finishes(self) -> str:
        return self.title

    # Showing it.

    def cells(self) -> Row:
        """Those that differ from what any object's line has."""
        return {}

    def detail_rows(self) -> Iterable[Row]:
        """The lines below its own."""
        return ()

    def samples(self) -> Iterable[Sample]:
        """Metrics beyond `stats()`. The labels of the run and the object are added to them."""
        return ()

    def flat_stats(self) -> Data:
        return self.stats

    def room_needed(self) -> int:
        """The bytes that it may come to hold."""
        return int(self.entry["settings"].get("max_bytes") or self.stats["bytes"])

    def advice_on_room(self) -> str:
        """How it can do with less, if not by a lower `max_bytes`."""
        return ""

    @staticmethod
    def preview(member: Member, record: bytes) -> Preview | None:
        """For what the kind's peek.lua has found, unless that is the record of a single value."""
        return None


STATUS_TYPES: dict[str, type[ObjectStatus]] = {}


def status_type(kind: str) -> type[ObjectStatus]:
    return STATUS_TYPES.get(kind, ObjectStatus)


def objects_in(status: Data) -> list[ObjectStatus]:
    return [status_type(entry["kind"])(status, entry) for entry in status["objects"]]
