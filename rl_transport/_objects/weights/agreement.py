"""What the first rank decides from the shares of all: whether they fit, and who sends what."""

import math
from typing import Any, NamedTuple

from rl_transport._base.errors import CodecError
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._objects.weights import manifest as m
from rl_transport._objects.weights.cutting import Offer
from rl_transport._values.codec import loads
from rl_transport._values.paths import shown_path


class Proposal(NamedTuple):
    """What a rank brings to a publication."""

    label: int | None
    first_call: int
    call: int
    """The rank's count of calls. A repeat of calls that failed also stands for those."""
    fields: list[m.Field]
    offers: list[Offer]


class Verdict(NamedTuple):
    """The first rank's answer to the proposals."""

    problem: str = ""
    late_ranks: tuple[int, ...] = ()
    """Those whose call the others have given up waiting for."""
    call: int = 0
    chosen: tuple[Any, ...] = ()
    """For each rank, the numbers of the offers that it is to send."""


def proposal_from(plain: Any) -> Proposal:
    label, first_call, call, fields, offers = plain
    fields = m.manifest_from((fields, ())).fields
    return Proposal(label, first_call, call, fields, list(map(Offer._make, offers)))


def decide(proposals: list[Proposal]) -> Verdict:
    labels = [proposal.label for proposal in proposals]
    call = max(proposal.call for proposal in proposals)
    if None in labels or len(set(labels)) > 1:  # equal labels prove that the calls belong together
        earliest = max(proposal.first_call for proposal in proposals)
        if late := [rank for rank, proposal in enumerate(proposals) if proposal.call < earliest]:
            return Verdict(late_ranks=tuple(late))
    try:
        for rank, label in enumerate(labels):
            if label != labels[0]:
                raise ValueError(f"rank 0 gives version={labels[0]}, and rank {rank} gives {label}")
        _check_fields(proposals)
        return Verdict(call=call, chosen=_choose(proposals))
    except unless_interrupt(ValueError) as problem:
        return Verdict(str(problem), call=call)


def _name(path: bytes) -> str:
    try:
        return shown_path(loads(path))
    except CodecError:
        return "a part of the value"


def _layout(field: m.Field) -> Any:
    if field.form == m.DICT:
        return m.DICT
    leaves = [(leaf.type == m.ARRAY, leaf.dtype, leaf.shape) for leaf in field.leaves]
    return field.form, field.outline, leaves


def _check_fields(proposals: list[Proposal]) -> None:
    known: dict[bytes, tuple[int, Any]] = {}
    for rank, proposal in enumerate(proposals):
        for field in proposal.fields:
            first, layout = known.setdefault(field.path, (rank, _layout(field)))
            if first != rank and layout != _layout(field):
                raise ValueError(
                    f"{_name(field.path)} differs between ranks {first} and {rank}, in its type, "
                    "dtype, shape or value"
                )


def _choose(proposals: list[Proposal]) -> tuple[list[int], ...]:
    """The lowest rank that has a region sends it. The same choice each time keeps patches small."""
    missing: dict[tuple[bytes, int], int] = {}
    senders: dict[Any, tuple[int, bytes]] = {}
    chosen: list[list[int]] = [[] for _ in proposals]
    for rank, proposal in enumerate(proposals):
        for field in proposal.fields:
            for at, leaf in enumerate(field.leaves):
                count = missing.get((field.path, at), math.prod(leaf.shape))
                missing[field.path, at] = count - sum(math.prod(box.shape) for box in leaf.boxes)
        for number, offer in enumerate(proposal.offers):
            path = proposal.fields[offer.field].path
            region = path, offer.leaf, offer.corner, offer.shape
            sender, checksum = senders.setdefault(region, (rank, offer.checksum))
            if checksum != offer.checksum:
                raise ValueError(
                    f"{_name(path)} differs between ranks {sender} and {rank}. A tensor that is "
                    "not sharded must be equal on all ranks that publish it; leave it out on all "
                    "but one"
                )
            if sender == rank:
                chosen[rank].append(number)
                missing[path, offer.leaf] -= math.prod(offer.shape)
    for (path, _), count in missing.items():
        if count:
            flaw = "lack some of its elements" if count > 0 else "overlap"
            raise ValueError(
                f"the shards of {_name(path)} on the {len(proposals)} ranks {flaw}; world_size "
                "must count just the ranks of its mesh"
            )
    return tuple(chosen)
