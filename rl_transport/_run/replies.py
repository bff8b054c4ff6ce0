"""What the scripts of runs, members and seats answer. Each script says what its fields mean."""

from typing import Any

from rl_transport._server.replies import Reply


class Page(Reply):
    """A part of a listing. The cursor is "0" after the last, as with Redis's SCAN."""

    cursor: bytes


class Written(Reply, too_large="taken size", any="taken"):
    """From a script that stores entries. It has stored the first `taken` of them."""

    taken: int
    size: int
    fitting: int
    """How many items of the next entry, a bundle, there is room for."""


class Unseated(Reply, unseated="born"):
    """The caller's seat has ended. `born` tells whether its object is still the same."""

    born: bytes | None


class Configured(Reply, mismatch="setting *stored", frozen="setting *stored", conflict="*why"):
    setting: bytes
    stored: list[bytes]
    why: list[bytes]


class Opened(Configured, ok="fields"):
    fields: list[bytes]


class Inspected(Reply, ok="now stats settings waits contents members"):
    now: int
    stats: list[bytes]
    settings: list[bytes]
    waits: list[Any]
    contents: list[Any]
    members: int


class Joined(Reply, ok="epoch joined is_rolled_back", format="format"):
    epoch: bytes
    joined: int
    is_rolled_back: bool
    format: bytes


class Upgraded(Reply, more="since", in_use="pid host"):
    since: bytes
    pid: bytes
    host: bytes


class Heartbeat(Reply, ok="next_due members news neighbours"):
    next_due: int
    members: int
    news: bytes
    neighbours: list[bytes]


class Begun(Reply, ok="token", owned="now owner_lives"):
    token: bytes
    now: int
    owner_lives: bool


class LaunchRead(Reply, ok="now token fields roles has_ended"):
    now: int
    token: bytes
    fields: list[bytes]
    roles: list[bytes]
    has_ended: bool


class Resolved(Reply, ran="words"):
    words: bytes


class RollCall(Page, ok="now cursor scopes members has_forgotten"):
    now: int
    scopes: list[bytes]
    members: list[Any]
    has_forgotten: bool


class Seats(Page, ok="now cursor seats"):
    now: int
    seats: list[Any]


class Readers(Reply, ok="version seats"):
    version: bytes
    seats: list[bytes]
