"""The scripts that keep the ledger of payloads. Each says what the fields of its reply mean."""

from rl_transport._run.replies import Page
from rl_transport._run.scripts import Scripts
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


_scripts = Scripts("payload")
RECLAIM = _scripts.repeatable("reclaim", "reclaimed").replying(Reclaimed)
LOCATE = _scripts.repeatable("locate").replying(Located)
RELOCATE = _scripts.once("relocate", "old new")
UPKEEP = _scripts.repeatable("upkeep", "#may_sweep #swept").replying(PendingWork)
ORPHANS = _scripts.unguarded("orphans", "epoch").replying(Orphans)
ASK_REACH = _scripts.repeatable("ask_reach", "gpu file").replying(Answers)
ANSWER_REACH = _scripts.repeatable("answer_reach", "question #known refusal")
STRANDED = _scripts.repeatable("stranded", "cursor").replying(Stranded)
