"""Getting the pieces of one version to this process, with each downloaded once for the host."""

import itertools
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rl_transport._base.errors import Damaged
from rl_transport._base.interrupts import ignoring, unless_interrupt
from rl_transport._base.operations import this_operation
from rl_transport._objects.weights import scripts
from rl_transport._objects.weights.host import HostStore, Kept, NewFile
from rl_transport._objects.weights.manifest import Manifest, Piece, checksum_of
from rl_transport._objects.weights.mapping import Mapped
from rl_transport._objects.weights.parallel import in_parallel
from rl_transport._objects.weights.patches import apply_patch
from rl_transport._payload.cuda.peer import PeerSection
from rl_transport._payload.payloads import Payloads
from rl_transport._payload.reader import Reader, Reading
from rl_transport._payload.record import parse_location
from rl_transport._run.client import ObjectClient
from rl_transport._run.waiting import Signal, Waiter, rounds
from rl_transport._server import names
from rl_transport._values.codec import Bytes
from rl_transport._values.items import Item

_STALLED_SECONDS = 3.0
"""A reader whose neighbour shows no life for this long downloads that one's piece itself."""


def _empty(size: int) -> Bytes:
    return np.empty(size, np.uint8)


_UNPOOLED = Reading(allocate=_empty)


class _Upload(NamedTuple):
    """The whole piece, or a patch for the piece with the checksum `base`."""

    base: bytes
    record: bytes


class _Polling(Signal):
    """A kernel lock cannot be awaited with a timeout, so it is tried at growing intervals."""

    pause = 0.0005

    def wait(self, seen: int, timeout: float, waiter: Waiter | None = None) -> None:
        self.pause = min(0.02, self.pause * 1.2)
        super().wait(seen, min(timeout, self.pause), waiter)


def _undecoded(data: Any, *, gpu_data: Any = None, **options: Any) -> Any:
    return np.frombuffer(data, np.uint8) if gpu_data is None else gpu_data


class Downloader:
    """Loads a handle's uploads as raw bytes, and keeps the bases that later patches may need."""

    def __init__(self, client: ObjectClient, warn: Callable[[str], None]) -> None:
        self.client, self.warn = client, warn
        self.bases: dict[bytes, Bytes] = {}
        """Pieces that shared memory had no room for, and that patches may follow."""
        self.reader = Reader(client, decode=_undecoded, unpacks=False)

    def load(self, record: bytes, how: Reading) -> Any:
        """The bytes behind a record. Raises `Gone`, `Lost` or `Damaged`."""
        (item,) = self.reader.try_to_load([None], [record], how)
        if not isinstance(item, Item):
            raise item
        return item.value


class Download:
    """The pieces of one version, as one read gathers them from slots, this host's files and Redis.

    Its methods raise `Gone`, `Lost` or `Damaged` if the version cannot be had.
    """

    def __init__(
        self, downloader: Downloader, serial: int, manifest: Manifest, retained: Collection[int]
    ) -> None:
        self.pieces: dict[int, Mapped] = {}
        self.private: set[int] = set()
        """The pieces that only this reader has, and that nothing else refers to."""
        self.on_host: set[int] = set()
        """Once it is closed, the serials of the versions that lie whole in shared memory."""
        self.trusts_slots = False
        """Whether pieces in the writer's own shared memory go unchecked, as a record's bytes do."""
        self.is_by_label = self._has_made_room = False
        self._downloader, self._listed = downloader, manifest.pieces
        self._serial, self._retained = serial, retained
        self._payloads = Payloads.of(downloader.client.seat().member)
        self._host = HostStore(self._payloads.member, downloader.client.scope)
        self._marker = self._host.marker(serial)
        self._needed: set[str] = set()
        self._carriers: set[str] = set()
        self._shared: set[int] = set()
        self._to_be_patched = {n for n, piece in enumerate(self._listed) if piece.is_patched}
        """The pieces that it has not brought, and that a reader could make from older ones."""

    @property
    def via(self) -> str:
        """The slowest way that any piece has taken."""
        return next((each for each in ("redis", "cuda", "shm") if each in self._carriers), "inline")

    @property
    def absent(self) -> set[int]:
        return set(range(len(self._listed))) - self.pieces.keys()

    def begin(self) -> None:
        """Takes the pieces that need neither a download nor a check."""
        self._marker.open()
        self._marker.set_patching(bool(self._to_be_patched))
        for number, piece in enumerate(self._listed):
            self._marker.name_piece(number, piece.checksum)
        if self.is_by_label:
            self._host.forget_by_label()
        self._needed = self._evict(self._serial).files
        for number, piece in enumerate(self._listed):
            if (self.trusts_slots or not piece.checksum) and (found := self._in_slot(piece)):
                self._note(number, found, piece.slot.partition(":")[0])

    def bring(self, numbers: set[int], *, may_be_private: bool) -> None:
        """Without `may_be_private`, it leaves out the pieces that shared memory has no room for."""
        self._bring(sorted(numbers - self.pieces.keys()), may_be_private)

    def let_go_of_bases(self, *, also_private: bool) -> None:
        """The read has brought what it needs, and so is done with the pieces of older versions."""
        self._marker.set_patching(False)
        if also_private:
            wanted = {piece.checksum for piece in self._listed}
            bases = self._downloader.bases
            self._downloader.bases = {key: bases[key] for key in wanted & bases.keys()}

    def bring_alone(self, number: int) -> None:
        """Into private memory, for a reader that will soon drop the piece again."""
        self._bring([number], may_be_private=True, keeps_bases=False)

    def peer_device(self, number: int) -> Any:
        """For a piece that lies on a peer GPU, the GPU to which its bytes are copied. Else None."""
        data = self.pieces[number].data if number in self.pieces else None
        return data.device if isinstance(data, PeerSection) else None

    def bytes_of(self, number: int, offset: int, size: int) -> Any:
        """A view of a piece's bytes or, if they lie on a peer GPU, a copy."""
        while (found := self.pieces[number].data[offset : offset + size]) is None:
            self.bring_alone(number)  # A writer that closes leaves its pieces in Redis.
        return found

    def _bring(
        self, numbers: Iterable[int], may_be_private: bool, keeps_bases: bool = True
    ) -> None:
        busy: list[int] = []

        def attempt(number: int) -> bool:
            if not self._marker.claim(number):
                return False
            try:
                self._get(number, may_be_private, keeps_bases)
            finally:
                self._marker.give_up(number)
            return True

        def describe(elapsed: str) -> str:
            title = self._downloader.client.title
            return f"another reader on this host is still downloading {title} after {elapsed}"

        def await_neighbour(number: int) -> None:
            sign, seen_at = None, 0.0
            for _ in rounds(_Polling(), describe):
                if attempt(number):
                    return
                if sign != (sign := self._marker.sign_of_life(number)):
                    seen_at = time.monotonic()
                elif time.monotonic() > seen_at + _STALLED_SECONDS:
                    return self._get(number, may_be_private, keeps_bases)

        def try_once(number: int) -> None:
            if not attempt(number):
                busy.append(number)

        in_parallel(try_once, numbers, self._marker.show_life)
        in_parallel(await_neighbour, busy, self._marker.show_life)

    def _get(self, number: int, may_be_private: bool, keeps_base: bool) -> None:
        piece = self._listed[number]
        found, carrier = self._in_slot(piece), piece.slot.partition(":")[0]
        if found is None:
            if not piece.checksum:
                piece = self._moved_off_gpu(number)
            found = self._host.find(piece.checksum, piece.size)
            if found is not None and not self._is_intact(number, found, piece.checksum):
                self._host.remove(piece.checksum)
                found = None
            is_from_here = self._host.tag in (piece.host, piece.slot.partition(":")[2][:8])
            carrier = "shm" if found is not None and is_from_here else "redis"
            found = found or self._download(number, piece, may_be_private)
        elif piece.checksum and not self._is_intact(number, found, piece.checksum):
            raise Damaged("a piece in the writer's shared memory does not match its checksum")
        if found is None:
            return
        if not found.path and carrier != "cuda":
            if piece.is_patched and keeps_base:
                self._downloader.bases[piece.checksum] = found.data
            else:
                self.private.add(number)
        self._note(number, found, carrier)

    def _note(self, number: int, found: Mapped, carrier: str) -> None:
        if found.path or carrier == "cuda":
            self._shared.add(number)
        self._carriers.add(carrier)
        self._to_be_patched.discard(number)
        self.pieces[number] = found

    def _in_slot(self, piece: Piece) -> Mapped | None:
        if not piece.slot:
            return None
        place = parse_location(piece.slot)
        if place.carrier == "cuda":
            sections = self._payloads.gpu_mappings.read(place, copy=False, on_demand=True)
            return sections and Mapped(sections[1])
        mappings = self._payloads.mappings
        data, segment = mappings.read(place, copy=False), mappings.segment(place.file)
        if data is None or segment is None:
            return None
        path = names.file_path(self._payloads.member.epoch, place.file)
        return Mapped(data, path, segment.start_of(place.slot))

    def _is_intact(self, number: int, found: Mapped, checksum: bytes) -> bool:
        """Readers that are at it together share this work. One that comes later checks again."""
        if self._marker.was_verified(number, since=this_operation().started):
            return True
        started = time.monotonic()
        if is_intact := checksum_of([found.data]) == checksum:
            self._marker.note_verified(number, started)
        return is_intact

    def _chain(self, piece: Piece, most: int) -> tuple[list[_Upload], list[_Upload], bytes]:
        """The uploads from the newest back to the whole piece; the shortcut; a late checksum."""
        named: dict[str, Any] = {"upload": piece.upload, "shortcut": piece.shortcut, "most": most}
        reply = self._downloader.client.call(scripts.CHAIN, **named)
        self._downloader.client.check(reply)
        chain, shortcut = (
            [_Upload(bytes.fromhex(base.decode()), record) for base, record in uploads]
            for uploads in (reply.chain, reply.shortcut)
        )
        return chain, shortcut, bytes.fromhex(reply.checksum.decode())

    def _routes(self, piece: Piece) -> Iterator[list[_Upload]]:
        """The ways to make a piece, shortest first, each from its last upload to its first."""
        chain, shortcut, _ = self._chain(piece, 1)
        yield from [shortcut] if shortcut else []
        for length in itertools.count(1):
            if length > len(chain):  # Small patches lie in their records, so ask for few at first.
                chain, _, _ = self._chain(piece, 4 * length)
            yield chain[:length]
            if length > len(chain) or not chain[length - 1].base:
                return

    def _moved_off_gpu(self, number: int) -> Piece:
        """Such a piece gets its checksum when its writer moves it into Redis."""
        piece = self._listed[number]
        chain, _, checksum = self._chain(piece, 1)
        if not checksum:
            self._downloader.reader.await_move(chain[0].record)
            _, _, checksum = self._chain(piece, 1)
        self._marker.name_piece(number, checksum)
        return piece._replace(checksum=checksum)

    def _download(self, number: int, piece: Piece, may_be_private: bool) -> Mapped | None:
        own = self._downloader.bases.get(piece.checksum) if may_be_private else None
        if own is not None and checksum_of([own]) == piece.checksum:
            return Mapped(own)
        for uploads in self._routes(piece):
            base = uploads[-1].base
            if base and base not in self._downloader.bases and not self._host.has(base):
                continue
            is_spare = bool(base) and base.hex() not in self._needed
            new = self._host.take(base, piece.size) if is_spare else None
            is_copied = new is None
            if (new := new or self._new_file(piece.size)) is None and not may_be_private:
                return None
            try:
                data = np.empty(piece.size, np.uint8) if new is None else new.data
                if is_copied and not self._start_from(uploads[-1], data):
                    continue
                for upload in reversed(uploads if base else uploads[:-1]):
                    apply_patch(self._downloader.load(upload.record, _UNPOOLED), data)
                started = time.monotonic()
                if checksum_of([data]) != piece.checksum:
                    continue  # The copy that it started from may have been at fault.
                if new is None:
                    return Mapped(data)
                kept = self._host.keep(new, piece.checksum)
                self._marker.note_verified(number, started)
                return kept
            finally:
                if new is not None:
                    self._host.discard(new)
        raise Damaged("a piece does not match its checksum")

    def _new_file(self, size: int) -> NewFile | None:
        """None if shared memory has no room, even without the versions that nobody is reading."""
        with ignoring(OSError):
            return self._host.create(size)
        if not self._has_made_room:
            self._retained, self._has_made_room = (), True
            self._needed = self._evict(self._serial, is_urgent=True).files
        try:
            return self._host.create(size)
        except unless_interrupt(OSError) as error:
            self._downloader.warn(f"{self._host.lacks_room(error)}. Each reader downloads the rest")
            return None

    def _start_from(self, upload: _Upload, data: Bytes) -> bool:
        """Fill `data` with the whole piece that is `upload`, or with the one that it patches."""
        if not upload.base:
            size = len(data)
            how = Reading(False, None, lambda wanted: data if wanted == size else _empty(wanted))
            source = self._downloader.load(upload.record, how)
        elif (source := self._downloader.bases.pop(upload.base, None)) is None:
            source = (self._host.find(upload.base, len(data)) or Mapped(())).data
        if len(source) != len(data):
            return False
        if not np.may_share_memory(source, data):
            data[:] = source
        return True

    def _evict(self, serial: int | None, is_urgent: bool = False) -> Kept:
        spared = self._to_be_patched.copy()  # other threads are bringing pieces
        return self._host.evict(serial, self._retained, spared, is_urgent=is_urgent)

    def close(self) -> None:
        self.pieces.clear()
        if self.is_by_label:
            self._host.note_by_label(self._serial)
        self._marker.close()
        kept = self._evict(None)
        is_whole = len(self._shared) == len(self._listed)
        self.on_host = kept.whole_versions | ({self._serial} if is_whole else set())
