"""The choice among carriers, and putting a frame where the choice says."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence

from rl_transport._base.arguments import choice
from rl_transport._base.errors import NoSlot, OutOfReach, TransportError
from rl_transport._base.operations import dismiss
from rl_transport._payload import chunks, shm
from rl_transport._payload.arena import Arena, Held
from rl_transport._payload.entry import Entry
from rl_transport._payload.payloads import Payloads
from rl_transport._payload.record import Location
from rl_transport._run.client import Seat
from rl_transport._server import locks
from rl_transport._values.codec import Frame, gpu

INLINE_BYTES = 8 * 2**10
MAX_INLINE_BYTES = 512 * 2**10
_WORTH_RECLAIMING_BYTES = 16 * 2**20
_MOST_CHUNKS_ALONG = 1000


def checked_via(via: str) -> str:
    choice("via", via, ("auto", "inline", "redis", "shm", "cuda"))
    if via in ("shm", "cuda") and not locks.SUPPORTED:
        raise ValueError(f"via={via!r} needs Linux")
    return via


class Carriers:
    """Stages the payloads of one seat."""

    def __init__(
        self, seat: Seat, scope: str, via: str, warn: Callable[[str, str], None], starts_cuda: bool
    ) -> None:
        """With `starts_cuda`, readers open GPU memory even if that starts CUDA in them."""
        self.seat = seat
        self.payloads = Payloads.of(seat.member)
        self.readers_version = b""
        """The version of the list of readers on which the choice rests."""
        self.has_stored = False
        self.sends_chunks_along = True
        """False once Redis has failed to take chunks that were not waited for."""
        self._scope = scope
        self._via = via
        self._warn = warn
        self._starts_cuda = starts_cuda
        self._readers: dict[str, bool] = {}
        self._shares_memory = False
        self._uses_gpu = False
        self._had_room = True
        self.follows_readers = via in ("auto", "cuda")

    def learn_readers(self) -> bool:
        """Returns whether the choice may now be another."""
        self.readers_version, readers = self.payloads.readers(self._scope)
        changed = readers != self._readers.keys()
        self._readers = {
            reader: self._readers.get(reader) or shm.finds_token(self.seat.member, reader)
            for reader in readers
        }
        before = self._shares_memory
        self._shares_memory = bool(readers) and all(self._readers.values())
        return before != self._shares_memory or (self._uses_gpu and changed)

    @property
    def has_remote_reader(self) -> bool:
        return not all(self._readers.values())

    @property
    def stays_local(self) -> bool:
        return self._via == "shm" or (self._shares_memory and self._had_room)

    def uses_redis(self, frame: Frame) -> bool:
        """As far as can be told before it is staged."""
        if self.follows_readers and not self.readers_version:
            self.learn_readers()
        return not (self.stays_local or (self._via == "cuda" and frame.gpu_parts))

    def not_inline(self, entries: list[Entry]) -> list[Entry]:
        if self._via == "cuda":
            return [e for e in entries if e.frame.gpu_parts or e.frame.size > INLINE_BYTES]
        most = {"shm": 0, "inline": math.inf}.get(self._via, INLINE_BYTES)
        return [entry for entry in entries if entry.frame.size > most]

    def stage(self, entries: Sequence[Entry]) -> list[tuple[Location, Frame]]:
        """Set `staged` on each entry. If this raises, what is set is for the caller to drop.

        Returns the payloads whose chunks the caller is to send along with its script.
        """
        if self.follows_readers and not self.readers_version:
            self.learn_readers()
        in_redis = []
        for entry in entries:
            if entry.frame.gpu_parts and self.follows_readers:
                self._stage_on_gpu(entry)
            if entry.staged is None and (self._via == "shm" or self._shares_memory):
                self._stage_in_shm(entry)
                self._had_room = entry.staged is not None
            if entry.staged is None:
                entry.staged = self.payloads.chunk_location(entry.frame.size)
                in_redis.append((entry.staged, entry.frame))
        if not in_redis:
            return []
        member, size = self.seat.member, sum([location.size for location, _ in in_redis])
        is_few = len(in_redis) + size // chunks.CHUNK_BYTES <= _MOST_CHUNKS_ALONG
        # In a cluster, chunks lie on other shards than the one that runs the script.
        if self.sends_chunks_along and is_few and not member.server.topology.sharded:
            return in_redis
        chunks.write(member, in_redis)
        self.sends_chunks_along = True
        return []

    def give_home(self, entry: Entry, size: int) -> memoryview | None:
        """Write an entry's frame into a slot of that size, if there is one to be had at once."""
        arena = self.payloads.arena
        try:
            entry.home = arena, arena.take(size, self._scope, lambda: None)
        except NoSlot:
            return None
        dismiss(arena)
        held = entry.home[1]
        place = held.area.segment.data(held.location.slot, size)
        entry.frame.write_into(place)
        entry.frame = Frame.of(place[: entry.frame.size])
        return place.data

    def _take(self, arena: Arena, entry: Entry) -> Held:
        def reclaim() -> None:
            # Each commit lists the freed slots. A round trip for newer news pays only if it may
            # save much memory.
            if entry.frame.size > _WORTH_RECLAIMING_BYTES:
                self.payloads.reclaim()

        take, held = functools.partial(arena.take, entry.frame.size, self._scope, reclaim), None
        with contextlib.suppress(NoSlot):
            held = take()
        if held is None:
            self.payloads.reclaim()
            with contextlib.suppress(NoSlot):
                held = take()
        if held is None:
            arena.trim(idle_seconds=0)
            held = take()
        entry.staged = held.location
        dismiss(arena)  # from here on, the slot is freed with the entry
        return held

    def _fall_back(self, carrier: str, error: TransportError, instead: str) -> None:
        if self._via == carrier:
            raise error from None
        self._warn(carrier, f"{error}. {instead}")

    def _stage_in_shm(self, entry: Entry) -> None:
        arena = self.payloads.arena
        # A slot that is mostly empty is better used for the next bundle.
        if (
            entry.home
            and entry.home[0] is arena
            and entry.frame.size * 2 > entry.home[1].location.size
        ):
            entry.staged = arena.shrink(entry.home[1], entry.frame.size)
            return
        try:
            arena.write(self._take(arena, entry), entry.frame)
        except NoSlot as error:
            self._fall_back("shm", error, "What does not fit goes through Redis")

    def _stage_on_gpu(self, entry: Entry) -> None:
        self._uses_gpu = True
        if not self._readers and self._via == "auto":
            return
        uuid = gpu.uuid_of(entry.frame.gpu_parts[0][1])
        assert uuid is not None
        arena, reach = self.payloads.on_gpu(uuid)
        started = self.payloads.started_readers
        if self._via == "cuda" and (
            self.has_remote_reader
            or any(each.known_refusal(self._readers) for each in (reach, started))
        ):
            self.learn_readers()  # that reader may have left, and no commit will say so
        readers = list(self._readers)
        refusal = "it is on another host" if self.has_remote_reader else ""
        if not (refusal or self._starts_cuda):
            refusal = started.refusal(readers, "")
        try:
            if not (refusal := refusal or reach.known_refusal(readers)):
                held = self._take(arena, entry)
                if not (refusal := reach.refusal(readers, held.location.file)):
                    arena.write(held, entry.frame, starts_cuda=self._starts_cuda)
                    return
            raise OutOfReach(f"a reader cannot open GPU memory: {refusal}")
        except (NoSlot, OutOfReach) as error:
            if entry.staged is not None:
                arena.give_back(entry.staged.id)
                entry.staged = None
            self._fall_back("cuda", error, "GPU tensors go through host memory")
