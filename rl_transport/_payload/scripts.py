"""The scripts that keep the ledger of payloads."""

from rl_transport._payload import replies
from rl_transport._run.scripts import Scripts

_scripts = Scripts("payload")
RECLAIM = _scripts.repeatable("reclaim", "reclaimed").replying(replies.Reclaimed)
LOCATE = _scripts.repeatable("locate").replying(replies.Located)
RELOCATE = _scripts.once("relocate", "old new")
UPKEEP = _scripts.repeatable("upkeep", "#may_sweep #swept").replying(replies.PendingWork)
ORPHANS = _scripts.unguarded("orphans", "epoch").replying(replies.Orphans)
ASK_REACH = _scripts.repeatable("ask_reach", "gpu file").replying(replies.Answers)
ANSWER_REACH = _scripts.repeatable("answer_reach", "question #known refusal")
STRANDED = _scripts.repeatable("stranded", "cursor").replying(replies.Stranded)
