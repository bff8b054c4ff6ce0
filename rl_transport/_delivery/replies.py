"""What the scripts of leases and teams answer. Each script says what its fields mean."""

from typing import Any

from rl_transport._server.replies import Reply


class TeamReply(Reply, rank_closed="place", rank_failed="place"):
    """Any step of a team may end with the news that a rank has left."""

    place: int


class RestoreBegun(Reply, ok="held leftover"):
    held: list[bytes]
    leftover: bytes


class LoadedFrom(Reply, ok="pairs"):
    pairs: list[bytes]


class Taken(
    TeamReply,
    ok="number is_borrowed widest remaining common_note own_note pages",
    finished="remainder",
    spent="count",
):
    number: bytes
    is_borrowed: bool
    widest: int
    remaining: int
    common_note: bytes
    own_note: bytes
    pages: int
    remainder: int
    count: int
    holder: str
    """Whose lease it is. The caller adds this."""


class Agreed(Reply, ok="decision"):
    decision: bytes


class LeaseEnded(Reply, ok="refused"):
    refused: int | None


class Delivered(Reply, ok="page"):
    page: list[Any]


class Trained(Reply, ok="committed page"):
    committed: int
    page: list[bytes]


class Committed(Reply, ok="total done teams looked_at"):
    total: int
    done: int
    teams: list[bytes]
    looked_at: int
