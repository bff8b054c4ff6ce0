"""Publishing a version: as one record if it is small, and else as a manifest and pieces."""

import contextlib
import functools
import itertools
import secrets
from collections.abc import Callable, ItemsView, Iterator
from typing import Any, NamedTuple

from rl_transport._base.errors import Full, NoSlot, TooLarge, Unavailable
from rl_transport._base.fork import PerProcess
from rl_transport._base.operations import on_failure
from rl_transport._delivery.team import Ranks
from rl_transport._objects.weights import manifest as m
from rl_transport._objects.weights import scripts
from rl_transport._objects.weights.agreement import Proposal, decide, proposal_from
from rl_transport._objects.weights.cutting import Cutter, estimated_size
from rl_transport._objects.weights.meeting import (
    PROPOSING,
    SENDING,
    Meeting,
    Published,
    Rank,
    is_plain_timeout,
)
from rl_transport._objects.weights.refusals import (
    DraftLost,
    MeetingOver,
    MeetingRestarted,
    WantsDeltas,
)
from rl_transport._objects.weights.replies import Publication
from rl_transport._objects.weights.status import advice_on_room
from rl_transport._objects.weights.uploading import Draft, Submission, Uploader, note_reply
from rl_transport._payload.destination import Destination
from rl_transport._payload.record import NO_LABELS
from rl_transport._payload.writer import Writer
from rl_transport._run.client import ObjectClient
from rl_transport._run.waiting import WaitingLock
from rl_transport._values.codec import Frame

_LARGE_BYTES = 16 * 2**20
_LOCAL_FACTOR = 6
"""A record may be this many times as large if all its readers are on the publisher's host. They
download nothing, so up to that size pieces would only cost time."""
_DELTA_BYTES = 64 * 2**10
"""With deltas, a version is worth its pieces from this size on. Also in publish.lua."""


class _Share(NamedTuple):
    """What one process has sent of a version."""

    manifest: m.Manifest
    draft: str
    uploads: int


class Publisher:
    """The writing side of a handle. It chooses the form of each version, and commits it."""

    def __init__(
        self,
        client: ObjectClient,
        via: str,
        compress: bool,
        ranks: Ranks | None,
        warn: Callable[[str], None],
    ) -> None:
        self._client, self._warn = client, warn
        destination = Destination(scripts.PUBLISH, on_reply=functools.partial(note_reply, client))
        self._writer = Writer(client, destination, via, compress)
        self._manifests = Writer(client, destination, "redis")
        self._uploader = Uploader(client, via)
        self._rank = None if ranks is None else PerProcess(lambda: Rank(ranks))
        self._lock = PerProcess(lambda: WaitingLock("publishing"))
        self._most_in_a_record = _LARGE_BYTES
        self.last: Published | None = None

    def publish(self, value: Any, label: int | None) -> int:
        value = dict(value) if isinstance(value, ItemsView) else value
        try:
            if self._rank is None and not isinstance(value, Iterator):
                with contextlib.suppress(TooLarge, WantsDeltas):
                    if (published := self._as_one_record(value, label)) is not None:
                        return published
            with self._lock.here.take():
                self._client.as_writer()
                if self._rank is None:
                    return self._alone(value, label)
                return self._with_ranks(self._rank.here, value, label)
        except (Full, DraftLost) as error:
            raise self._explained(error) from None

    def _as_one_record(self, value: Any, label: int | None) -> int | None:
        """None if it is too large."""
        most, size = self._most_in_a_record, estimated_size(value)
        if most == _LARGE_BYTES and most < size <= most * _LOCAL_FACTOR:
            self._client.as_writer()
            _, all_are_here = self._uploader.find_readers()
            most *= _LOCAL_FACTOR if all_are_here else 1
        if self._writer.via != "inline" and size > most:
            return None
        if (frame := self._writer.encode(value)).size > most:
            return None
        self._writer.write([entry := _version(frame, label)])
        self.last = Published(entry.reply.label, entry.reply.serial)
        return self.last.label

    def _begin(self) -> Draft:
        """Whatever ends the operation, the server then drops all that is not published."""
        client, name = self._client, secrets.token_hex(8)

        def abandon() -> None:
            with client.briefly():
                client.call(scripts.ABANDON, draft=name)

        on_failure(name, abandon, client.upkeep)
        draft = Draft(self._uploader, name, self._warn)
        on_failure(draft, draft.close, client.upkeep)
        self._most_in_a_record = _DELTA_BYTES if draft.has_deltas else _LARGE_BYTES
        return draft

    def _alone(self, value: Any, label: int | None) -> int:
        for attempt in itertools.count():
            draft, cutter = self._begin(), Cutter(self._client.membership.allow_pickle, None)
            try:
                draft.send(cutter.cuts(value))
                if isinstance(value, Iterator) and len(cutter.fields) == 1:
                    raise ValueError("the iterator of weights is empty; has it been used before?")
                reply = self._commit([_share(draft, cutter)], label, "")
                break
            except DraftLost:
                if attempt or isinstance(value, Iterator):
                    raise
                draft.close()
                self._client.call(scripts.ABANDON, draft=draft.name)
        self.last = Published(reply.label, reply.serial)
        draft.close(reply.serial)
        return reply.label

    def _commit(self, shares: list[_Share], label: int | None, ticket: str) -> Publication:
        manifest = m.united([share.manifest for share in shares])
        # A piece in a slot has a location, in which its writer's host follows the carrier.
        hosts = {piece.host or piece.slot.partition(":")[2][:8] for piece in manifest.pieces}
        drafts = " ".join(f"{share.draft} {share.uploads}" for share in shares)
        host = hosts.pop() if len(hosts) == 1 else ""
        frame, size = Frame.of(m.pack(manifest)), str(m.size_of(manifest))
        self._manifests.write_now([entry := _version(frame, label, size, drafts, ticket, host)])
        return entry.reply

    def _with_ranks(self, rank: Rank, value: Any, label: int | None) -> int:
        upkeep, meeting = self._client.upkeep, Meeting(self._client, rank)
        on_failure(meeting, meeting.give_up, upkeep)
        draft = self._begin()
        # Undo steps run newest first. Register this one again, so that the other ranks hear of our
        # error before our uploads are deleted. Otherwise they would report only missing uploads.
        on_failure(meeting, meeting.give_up, upkeep)
        cutter = Cutter(self._client.membership.allow_pickle, rank.ranks.world_size)
        try:
            draft.send(cutter.cuts(value))
            proposal = _proposal(rank, draft, cutter, label)
            while True:
                try:
                    published = self._meet(meeting, rank, proposal, draft, cutter)
                    break
                except MeetingRestarted:
                    meeting.begin_again()
        except Exception as error:
            meeting.note_failure(self._explained(error))
            # A timeout promises that nothing was published, so ask the server whether that is so.
            if not is_plain_timeout(error) or (published_anyway := meeting.give_up()) is None:
                raise
            published = published_anyway
        rank.failed, self.last = None, published
        draft.close(published.serial)
        return published.label

    def _meet(
        self, meeting: Meeting, rank: Rank, proposal: Proposal, draft: Draft, cutter: Cutter
    ) -> Published:
        meeting.arrive()
        if meeting.leads:
            posts = meeting.gather(PROPOSING, m.pack(proposal))
            meeting.rule(verdict := decide([proposal_from(m.unpack(post)) for post in posts]))
        else:
            verdict = meeting.await_verdict(m.pack(proposal))
        if cutter.offers:
            draft.send(cutter.cuts_of_offers(verdict.chosen[rank.ranks.rank]))
        share = m.pack(_share(draft, cutter))
        if meeting.leads:
            posts = [m.unpack(post) for post in meeting.gather(SENDING, share)]
            shares = [_Share(m.manifest_from(post[0]), *post[1:]) for post in posts]
            with contextlib.suppress(MeetingOver):
                self._commit(shares, proposal.label, meeting.ticket)
        published = meeting.await_outcome(share)
        rank.calls = verdict.call
        return published

    def _explained(self, error: Exception) -> Exception:
        """The error that the caller of `publish` is to get for this one."""
        if isinstance(error, DraftLost):
            return Unavailable(str(error))
        if not isinstance(error, Full) or isinstance(error, NoSlot):
            return error
        found = self._client.inspect()
        return Full(
            f"{str(error).partition(', so ')[0]}, so no new version of {self._client.title} was "
            f"published. Raise maxmemory. {advice_on_room(found.stats, found.settings)}"
        )


def _version(frame: Frame, label: int | None, *of_pieces: str) -> Submission[Publication]:
    """One record, or a manifest with what publish.lua must know of its pieces."""
    words = b"" if label is None else b"%d" % label, *map(str.encode, of_pieces)
    return Submission(frame, NO_LABELS, words)


def _share(draft: Draft, cutter: Cutter) -> _Share:
    manifest = m.Manifest(cutter.fields, draft.listed(cutter.count))
    return _Share(manifest, draft.name, len(draft.uploads))


def _proposal(rank: Rank, draft: Draft, cutter: Cutter, label: int | None) -> Proposal:
    """A call that has just what the failed calls before it had counts as a repeat of those."""
    fields = [
        each._replace(leaves=[leaf._replace(boxes=[*leaf.boxes]) for leaf in each.leaves])
        for each in cutter.fields
    ]
    pieces = [piece.checksum or piece.upload for piece in draft.listed(cutter.count)]
    content = m.checksum_of([m.pack((label, fields, cutter.offers, pieces))])
    if rank.failed is None or rank.failed[0] != content:
        rank.failed = content, rank.calls
    return Proposal(label, rank.failed[1], rank.calls, fields, cutter.offers)
