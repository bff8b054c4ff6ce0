"""What the scripts of weights answer. Each script says what its fields mean."""

from rl_transport._run.replies import Written
from rl_transport._server.replies import Reply


class Publication(Written, any="taken label serial"):
    label: int
    serial: int


class Begun(Reply, ok="has_deltas losses newest retained"):
    has_deltas: bool
    losses: int
    newest: int
    retained: list[bytes]


class Uploaded(Written, any="taken id location"):
    id: bytes
    location: bytes


class Met(Reply, at="stage posted has_posted verdict", over="outcome"):
    stage: int
    posted: int
    has_posted: bool
    verdict: bytes
    outcome: bytes


class MissingRanks(Reply, ok="ranks"):
    ranks: list[int]


class Pinned(Reply, ok="serial label ordinal record in_pieces retained"):
    serial: int
    label: int
    ordinal: int
    record: bytes
    in_pieces: bool
    retained: list[bytes]


class Loaded(Reply, any="loaded cause"):
    loaded: int
    cause: bytes


class Chain(Reply, ok="chain shortcut checksum"):
    chain: list[list[bytes]]
    shortcut: list[list[bytes]]
    checksum: bytes


class Listed(Reply, ok="entries"):
    entries: list[bytes]
