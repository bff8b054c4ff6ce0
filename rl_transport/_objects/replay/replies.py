"""What the scripts of replay buffers answer. Each script says what its fields mean."""

from rl_transport._run.replies import Written
from rl_transport._server.replies import Reply


class Added(Written, any="taken first_key is_short_of_bytes"):
    first_key: int
    is_short_of_bytes: bool


class Sampled(Reply, ok="has_pinned *listed", paged="pages", waiting="cooling", full="needed"):
    has_pinned: bool
    listed: list[bytes]
    pages: int
    cooling: int
    needed: int


class Drawn(Reply, ok="listed records"):
    listed: bytes
    records: list[bytes | None]


class Prioritized(Reply, ok="found"):
    found: int


class Scanned(Reply, ok="last listed records"):
    last: int
    listed: list[bytes]
    records: list[bytes | None]
