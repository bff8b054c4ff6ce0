"""The table that turns a script's status into the error that the caller gets."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rl_transport._base.errors import (
    ConfigMismatch,
    Finished,
    Full,
    LeaseLost,
    Timeout,
    WorkerFailed,
)


class Refusal(NamedTuple):
    """The message is a format. It may name `title`, `noun` and `run`, fields of the `reply`, and
    the facts that the caller gives. A fact that is a function is called only if it is named."""

    error: type[Exception]
    message: str

    def raised_for(self, facts: Mapping[str, Any]) -> Exception:
        return self.error(self.message.format_map(_Facts(facts)))


class _Facts(dict[str, Any]):
    """Calls a fact that is a function, when a message asks for it."""

    def __getitem__(self, name: str) -> Any:
        fact = super().__getitem__(name)
        return fact() if callable(fact) else fact


REFUSALS = {
    b"conflict": Refusal(ValueError, "{title}: {why}"),
    b"mismatch": Refusal(
        ConfigMismatch,
        "{title} has {stored}, not {wanted}. To change it, call configure({wanted}) on a handle "
        "that leaves it out",
    ),
    b"frozen": Refusal(
        ConfigMismatch,
        "{title} has {stored}, not {wanted}. It shapes the stored data, so it cannot change after "
        "the first write",
    ),
    b"finished": Refusal(Finished, "{title} has finished{so}"),
    b"full": Refusal(Full, "{title} {lack}. {usage}"),
    b"too_large": Refusal(Full, "this write of {size} is more than {title} can ever hold. {usage}"),
    b"workers_failed": Refusal(WorkerFailed, "nobody is left to write to {title}:\n{failures}"),
    b"lost": Refusal(
        LeaseLost,
        "this batch of {title} is no longer held: its reader was taken for dead or replaced, or "
        "its {noun} were cleared or given to another",
    ),
    b"displaced": Refusal(LeaseLost, "a newer reader has taken this one's place in {title}"),
    b"regrouped": Refusal(
        LeaseLost,
        "a rank that reads {title} was restarted or taken for dead, so all ranks have lost their "
        "leases. The next read starts their steps afresh",
    ),
    b"rank_closed": Refusal(Finished, "rank {rank} has closed its handle on {title}"),
    b"rank_failed": Refusal(
        WorkerFailed, "rank {rank}, which reads {title} too, has failed or died"
    ),
    b"timeout": Refusal(Timeout, "another rank has timed out: {waited}"),
}
"""A kind of object adds its own rows, in its `ObjectType`."""
