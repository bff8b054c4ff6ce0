"""The errors for the statuses of the weights' scripts, and for the outcomes of a meeting."""

from rl_transport._base.errors import (
    ConfigMismatch,
    Finished,
    Gone,
    LeaseLost,
    Timeout,
    TransportError,
    WorkerFailed,
)
from rl_transport._run.refusals import Refusal


class WantsDeltas(TransportError):
    """The publisher is to send the version in pieces instead."""


class NoBase(TransportError):
    """The publisher is to send the whole piece instead of a patch."""


class DraftLost(TransportError):
    """The publisher may send all its pieces again. If it cannot, the caller gets `Unavailable`."""


class MeetingOver(TransportError):
    """The first rank cannot commit, and is to fetch the meeting's outcome."""


class MeetingRestarted(TransportError):
    """A rank that did not belong has left, or the server has lost writes. All are to meet again."""


REFUSALS = {
    b"gone": Refusal(Gone, "v{label} of {title} is not stored; the stored versions are: {stored}"),
    b"workers_failed": Refusal(
        WorkerFailed,
        "too few readers are left to load v{label} of {title}:\n{cause}",
    ),
    b"freed": Refusal(Gone, "it was freed while it was being read"),
    b"delta": Refusal(WantsDeltas, "{title} take no single record of this size with delta=True"),
    b"no_base": Refusal(NoBase, "the upload that a patch builds on is no longer stored"),
    b"no_draft": Refusal(
        DraftLost,
        "the server has dropped the pieces that were sent for {title}, since it took a publisher "
        "for dead or has lost writes. Nothing was published",
    ),
    b"over": Refusal(MeetingOver, "another rank has given up on this version of {title}"),
    # The outcomes of a meeting. Each comes with a `number`, mostly a rank, and perhaps a `text`.
    b"again": Refusal(MeetingRestarted, "the ranks that publish {title} must meet again"),
    b"late": Refusal(Timeout, "the other ranks have given up waiting for this version of {title}"),
    b"timeout": Refusal(Timeout, "rank {number} has given up on this version, with {text}"),
    b"error": Refusal(WorkerFailed, "rank {number} could not publish its share of {title}: {text}"),
    b"closed": Refusal(Finished, "rank {number} has closed its handle on {title}"),
    b"failed": Refusal(WorkerFailed, "rank {number}, which publishes {title} too, failed: {text}"),
    b"dead": Refusal(WorkerFailed, "rank {number}, which publishes {title} too, has died"),
    b"resized": Refusal(
        ConfigMismatch, "another rank publishes {title} with world_size={number}, not {world_size}"
    ),
    b"displaced": Refusal(
        LeaseLost,
        "a later launch of the trainer publishes {title} now, so this handle no longer can",
    ),
    b"refused": Refusal(ValueError, "the ranks cannot publish {title} together: {text}"),
}
