"""The scripts and stored settings of episodes."""

import functools
from collections.abc import Callable
from typing import Any

from rl_transport._base.arguments import byte_size, integer
from rl_transport._base.errors import ConfigMismatch, Finished, Gone, WorkerFailed
from rl_transport._delivery import scripts as shared
from rl_transport._objects.episodes import replies
from rl_transport._run.client import ObjectType
from rl_transport._run.refusals import Refusal
from rl_transport._run.scripts import Kind
from rl_transport._run.settings import Setting

MAX_WORKERS = 1_000_000

_SETTINGS = {
    "num_workers": Setting(None, functools.partial(integer, low=1, high=MAX_WORKERS)),
    "max_bytes": Setting(2 * 2**30, byte_size),
}

_WRITE_REFUSALS = {
    b"finished": Refusal(Finished, "the trainer of run {run} has finished"),
    b"no_numbers": Refusal(
        ConfigMismatch, "worker {worker} owns no numbers since num_workers of {title} was lowered"
    ),
}
_READ_REFUSALS = {
    b"finished": Refusal(Finished, "the trainer has finished: {waited}"),
    b"closed": Refusal(Finished, "every worker has closed: {waited}"),
    b"workers_failed": Refusal(WorkerFailed, "{failures}"),
    b"failed_twice": Refusal(
        WorkerFailed,
        "episode {reply.number} of run {run} has failed twice. Discard it, or fetch it again for "
        "two more tries.\n{notes}",
    ),
    b"gone": Refusal(
        Gone,
        "episode {reply.number} of run {run} has been acknowledged or discarded. Go on with a "
        "later number, or call restart(at={reply.number}), which drops all stored episodes and "
        "uses this one again",
    ),
    b"no_steps": Refusal(
        ValueError, "max_steps needs episodes stored with steps; {reply.number} is not"
    ),
    b"agents": Refusal(ConfigMismatch, "{title} has several agents; pass agents={agents!r}"),
}

_kind = Kind("episodes")
PUBLISHER = ObjectType(
    _kind, _SETTINGS, "RolloutPublisher", "episodes", ("opened", "guest"), _WRITE_REFUSALS
)
FETCHER = ObjectType(_kind, _SETTINGS, "TrainerFetcher", "episodes", refusals=_READ_REFUSALS)

STORE = _kind.write("store", "worker agent #opened #helps #claims #backlog").replying(
    replies.Stored
)
OWN_NEXT = _kind.once("own_next", "worker agent #opened").replying(replies.OwnNext)
CLAIM = _kind.once("claim", "worker agent #opened #done #takes #is_unseen").replying(
    replies.Claimed
)
WANTED = _kind.repeatable("wanted", "worker agent").replying(replies.Wanted)
FETCH = _kind.repeatable(
    "fetch",
    "#first #last #size #at_least #max_steps agents round #opened #grace #looks progress #is_last",
).replying(replies.Fetched)
RECORDS = _kind.repeatable("records", "agents round").replying(replies.Records)
MISSING = _kind.repeatable("missing", "#give_up").replying(replies.Missing)
REQUEST = _kind.job("request", "#again")
FREE = _kind.job("free", "#first #last round outcome")
REJECT = _kind.repeatable("reject", "number record outcome")
RESTART = _kind.once("restart", "#at").replying(replies.Restarted)
FINISH = _kind.once("finish")
UNFREED = _kind.repeatable("unfreed", "#start #size").replying(replies.Unfreed)
STORED = _kind.repeatable("stored", "cursor").replying(replies.StoredNumbers)
AGREE = shared.agree(_kind)

for _busy in STORE, CLAIM, FETCH, FREE:
    _kind.add_common_case(_busy)

padded: Callable[[int], bytes] = b"%015d".__mod__


def bounds_or_list(numbers: list[int]) -> dict[str, Any]:
    """The arguments that name some numbers: `first` and `last` if they are consecutive."""
    if numbers and numbers == list(range(numbers[0], numbers[0] + len(numbers))):
        return {"first": numbers[0], "last": numbers[-1]}
    return {"first": None, "last": None, "rest": list(map(padded, numbers))}
