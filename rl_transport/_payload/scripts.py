"""The scripts that keep the ledger of payloads."""

from rl_transport._run.scripts import Scripts

_scripts = Scripts("payload")
RECLAIM = _scripts.repeatable("reclaim", "reclaimed", "ok: freed")
LOCATE = _scripts.repeatable("locate", "", "ok: fates")
RELOCATE = _scripts.once("relocate", "old new")
UPKEEP = _scripts.repeatable(
    "upkeep", "#may_sweep #swept", "ok: has_more has_files garbage moves sweep questions"
)
ORPHANS = _scripts.unguarded("orphans", "epoch", "ok: orphans")
ASK_REACH = _scripts.repeatable("ask_reach", "gpu file", "ok: answers")
ANSWER_REACH = _scripts.repeatable("answer_reach", "question #known refusal")
STRANDED = _scripts.repeatable("stranded", "cursor", "ok: cursor locations")
