"""What the scripts of the ledger answer. Each script says what its fields mean."""

from rl_transport._run.replies import Page
from rl_transport._server.replies import Reply


class Reclaimed(Reply, ok="freed"):
    freed: list[bytes]


class Located(Reply, ok="fates"):
    fates: list[bytes]


class PendingWork(Reply, ok="has_more has_files garbage moves sweep questions"):
    has_more: bool
    has_files: bool
    garbage: list[bytes]
    moves: list[bytes]
    sweep: int
    questions: list[bytes]


class Orphans(Reply, ok="orphans"):
    orphans: list[bytes]


class Answers(Reply, ok="answers"):
    answers: list[bytes | None]


class Stranded(Page, ok="cursor locations"):
    locations: list[bytes]
