"""The scripts that keep the ledger of payloads."""

from rl_transport._run.scripts import Scripts
from rl_transport._server.script import lua

PAYLOADS = lua(__package__, "payloads")

_scripts = Scripts(__package__, PAYLOADS)
READERS = _scripts.repeatable("readers", "#reads")
RECLAIM = _scripts.once("reclaim")
LOCATE = _scripts.repeatable("locate")
RELOCATE = _scripts.once("relocate", "old new")
CHORES = _scripts.repeatable("chores", "#may_sweep #swept")
ORPHANS = _scripts.unguarded("orphans", "epoch")
ASK_REACH = _scripts.repeatable("ask_reach", "gpu file")
ANSWER_REACH = _scripts.repeatable("answer_reach", "question #known refusal")
