"""Sending pieces: whole, as patches, or into memory that the readers of this host share."""

import contextlib
import functools
import itertools
import random
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from rl_transport._base.errors import NoSlot, OutOfReach
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._base.text import amount
from rl_transport._objects.weights import scripts
from rl_transport._objects.weights.cutting import Cut
from rl_transport._objects.weights.host import HostStore
from rl_transport._objects.weights.manifest import Piece, checksum_of
from rl_transport._objects.weights.parallel import in_parallel
from rl_transport._objects.weights.patches import make_patch
from rl_transport._objects.weights.refusals import NoBase
from rl_transport._objects.weights.replies import Uploaded
from rl_transport._payload.carriers import MAX_INLINE_BYTES
from rl_transport._payload.destination import Destination
from rl_transport._payload.entry import Entry
from rl_transport._payload.payloads import Payloads
from rl_transport._payload.record import NO_LABELS
from rl_transport._payload.shm import finds_token
from rl_transport._payload.writer import Writer
from rl_transport._run.client import ObjectClient, Seat
from rl_transport._run.replies import Written
from rl_transport._run.waiting import stop_if_cancelled
from rl_transport._values.codec import Bytes, Frame, buffers

R = TypeVar("R", bound=Written)

# A late reader needs a whole piece and all patches since. So a piece is sent whole again when those
# have reached a share of its size, or a number. Each piece draws its limits from between a half and
# all of these, so that they do not all fall due in the same version.
_CHAIN_SHARE, _CHAIN_LENGTH = 0.5, 64
_SHORTCUT_SHARE = 1 / 8
_CACHED_BYTES = 2**18

_random = random.SystemRandom()


class Base(NamedTuple):
    """The publisher's copy of a piece as it last sent it."""

    data: Bytes
    checksum: bytes
    upload: bytes
    chain_bytes: int
    chain_length: int
    allowance: float


class _HashedFrame(Frame):
    """Hashes each stretch of its copy while that is still in the CPU's cache."""

    checksum = b""

    def write_into(self, target: Bytes) -> None:
        def copied() -> Any:
            position = 0
            for part in self.host_buffers():
                source = np.frombuffer(part, np.uint8)
                for start in range(0, len(source), _CACHED_BYTES):
                    stretch = source[start : start + _CACHED_BYTES]
                    target[position : position + len(stretch)] = stretch
                    yield target[position : position + len(stretch)]
                    position += len(stretch)

        self.checksum = checksum_of(copied())


def _hashed(frame: Frame) -> _HashedFrame:
    return _HashedFrame(frame.parts, frame.host_size, frame.gpu_parts, frame.size)


@dataclass(slots=True, eq=False)
class Submission(Entry, Generic[R]):
    """A version or an upload on its way. Its script says what its `words` mean."""

    words: tuple[bytes, ...]
    draft: str = ""
    reply: R = field(init=False)

    def arguments(self) -> tuple[bytes, ...]:
        return self.words


def note_reply(client: ObjectClient, reply: R, taken: list[Submission[R]]) -> None:
    client.check(reply)
    for entry in taken:
        entry.reply = reply


class Uploader:
    """The writers of a handle's pieces, and the bases that its next patches build on."""

    def __init__(self, client: ObjectClient, via: str) -> None:
        self.client, self.via = client, via
        destination = Destination(
            scripts.UPLOAD,
            lambda seat, first: {"draft": first.draft},
            functools.partial(note_reply, client),
        )
        self.slot_writers = {
            carrier: Writer(client, destination, carrier, starts_cuda=via == "cuda")
            for carrier in ("shm", "cuda")
        }
        self.redis_writer = Writer(client, destination, "inline" if via == "inline" else "redis")
        self.bases: dict[int, Base] = {}
        self.losses = 0
        """How many versions the server had found unreadable when the bases were last checked."""

    def find_readers(self) -> tuple[bool, bool]:
        """Whether some readers get versions through this host's memory, and whether all do."""
        if self.via not in ("auto", "cuda"):
            return self.via == "shm", self.via == "shm"

        def look(seat: Seat) -> list[bool]:
            _, readers = Payloads.of(seat.member).readers(self.client.scope)
            return [finds_token(seat.member, each) for each in readers]

        are_here = self.client.with_seat(look)
        return any(are_here), any(are_here) and all(are_here)


class Draft:
    """One process's pieces of one version. The server holds them until that is published."""

    def __init__(self, uploader: Uploader, name: str, warn: Callable[[str], None]) -> None:
        self.name = name
        self.pieces: dict[int, Piece] = {}
        self.uploads: list[bytes] = []
        self._uploader, self._warn = uploader, warn
        self._sent: dict[bytes, int] = {}
        self._duplicates: dict[int, int] = {}
        client = uploader.client
        state = client.call(scripts.BEGIN, draft=name)
        self.has_deltas = state.has_deltas
        if state.losses != uploader.losses or not self.has_deltas:
            uploader.bases, uploader.losses = {}, state.losses

        def reclaim_slots(seat: Seat) -> None:
            if (payloads := Payloads.of(seat.member)).holds_slots:
                payloads.reclaim()

        client.with_seat(reclaim_slots)
        some_are_here, self._stays_here = uploader.find_readers()
        self._leaves_copies = some_are_here and not self._stays_here
        self._host = HostStore(client.seat().member, client.scope)
        self._marker = self._host.draft_marker(state.newest)
        if self._leaves_copies:
            self._marker.open()
        to_be_patched = range(sys.maxsize if self.has_deltas else 0)
        self._host.evict(state.newest, set(map(int, state.retained)), to_be_patched)

    def send(self, cuts: Iterable[Cut]) -> None:
        """Pieces that stay on the GPU need no work outside the GIL, so threads would slow them."""
        in_parallel(self._send_through_host, itertools.filterfalse(self._send_on_gpu, cuts))

    def _send_on_gpu(self, cut: Cut) -> bool:
        """Put a piece with GPU tensors in a cuda slot. False if it must go through the host."""
        via = self._uploader.via
        may = via == "cuda" or (via == "auto" and self._stays_here)
        return may and bool(cut.frame.gpu_parts) and self._send_to_slot(cut, "cuda")

    def _send_through_host(self, cut: Cut) -> None:
        if not (self._stays_here and self._send_to_slot(cut, "shm")):
            self._send_to_redis(cut)

    def _send_to_slot(self, cut: Cut, carrier: str) -> bool:
        stop_if_cancelled()
        frame = _hashed(cut.frame)
        try:
            reply = self._upload(self._uploader.slot_writers[carrier], frame)
        except (NoSlot, OutOfReach) as error:
            if carrier == self._uploader.via:
                raise
            self._warn(f"{error}. Such pieces take a slower way")
            return False
        slot = reply.location.decode()
        self.pieces[cut.number] = Piece(frame.checksum, frame.size, reply.id, slot=slot)
        self._uploader.bases.pop(cut.number, None)
        return True

    def _send_to_redis(self, cut: Cut) -> None:
        stop_if_cancelled()
        frame, bases, size = _hashed(cut.frame), self._uploader.bases, cut.frame.size
        if self._uploader.via == "inline" and size > MAX_INLINE_BYTES:
            raise ValueError(f"via='inline' carries at most {amount(MAX_INLINE_BYTES)}")
        frame.write_into(data := buffers.allocate(size))
        checksum = frame.checksum
        if (original := self._sent.setdefault(checksum, cut.number)) != cut.number:
            self._duplicates[cut.number] = original
            return
        base, shortcut = None, b""
        if (old := bases.get(cut.number)) is not None and len(old.data) == size:
            with contextlib.suppress(NoBase):
                base, shortcut = self._build_on(old, data, checksum, cut.width)
        if base is None:
            upload = self._upload(self._uploader.redis_writer, Frame.of(data)).id
            base = Base(data, checksum, upload, 0, 0, _random.uniform(0.5, 1))
        if self.has_deltas:
            bases[cut.number] = base
        piece = Piece(checksum, size, base.upload, shortcut, is_patched=self.has_deltas)
        self.pieces[cut.number] = self._left_here(cut.number, piece, data)

    def _build_on(
        self, old: Base, data: Bytes, checksum: bytes, width: int
    ) -> tuple[Base | None, bytes]:
        """The new base if no whole piece is needed, and otherwise perhaps a shortcut."""
        if checksum == old.checksum:
            client = self._uploader.client
            client.check(client.call(scripts.REUSE, draft=self.name, id=old.upload))
            self.uploads.append(old.upload)
            return old, b""
        room = len(data) * _CHAIN_SHARE
        if old.chain_length:
            has_room = old.chain_length < _CHAIN_LENGTH * old.allowance
            room = room * old.allowance - old.chain_bytes if has_room else 0
        patch = make_patch(old.data, data, width, int(max(room, len(data) * _SHORTCUT_SHARE)))
        if patch is None:
            return None, b""
        upload = functools.partial(
            self._upload, self._uploader.redis_writer, Frame.of(patch), old.checksum
        )
        if len(patch) > room:
            return None, upload().id
        chain = old.chain_bytes + len(patch), old.chain_length + 1
        return Base(data, checksum, upload(old.upload).id, *chain, old.allowance), b""

    def _upload(
        self, writer: Writer, frame: Frame, base: bytes = b"", parent: bytes = b""
    ) -> Uploaded:
        """For a patch, `base` is the checksum of what it applies to. If it continues a chain,
        `parent` is the upload before it."""
        words = base.hex().encode(), parent
        entry: Submission[Uploaded] = Submission(frame, NO_LABELS, words, self.name)
        writer.write_now([entry])
        self.uploads.append(entry.reply.id)
        return entry.reply

    def _left_here(self, number: int, piece: Piece, data: Bytes) -> Piece:
        """Readers on this host should not have to download what was made here."""
        if not self._leaves_copies:
            return piece
        self._marker.name_piece(number, piece.checksum)
        try:
            self._host.put(piece.checksum, Frame.of(data))
        except unless_interrupt(OSError) as error:
            self._warn(f"{self._host.lacks_room(error)}. Readers here download what does not fit")
            return piece
        return piece._replace(host=self._host.tag)

    def listed(self, count: int) -> list[Piece]:
        """Its pieces in order, once all have been sent."""
        for number, original in self._duplicates.items():
            self.pieces[number] = self.pieces[original]
            if original in self._uploader.bases:
                self._uploader.bases[number] = self._uploader.bases[original]
        return [self.pieces[number] for number in range(count)]

    def close(self, serial: int | None = None) -> None:
        """`serial` is that of the version, if it has been published."""
        self._marker.close_draft(serial)
        if serial is not None:
            bases = self._uploader.bases
            self._uploader.bases = {number: bases[number] for number in self.pieces.keys() & bases}
