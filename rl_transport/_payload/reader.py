"""The one way in which records become items, wherever their bytes have got to."""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple, TypeAlias, cast

from rl_transport._base.errors import CodecError, Damaged, Gone, TransportError
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._payload import chunks, scripts
from rl_transport._payload.payloads import Payloads
from rl_transport._payload.record import (
    BUNDLE_START,
    Location,
    parse_location,
    unpack_bundle,
    unpack_record,
)
from rl_transport._run.client import ObjectClient
from rl_transport._run.scripts import pages
from rl_transport._run.waiting import Signal, rounds
from rl_transport._values.codec import Bytes, buffers, decode
from rl_transport._values.codec.compression import is_packed, unpacked
from rl_transport._values.codec.frame import MAGIC
from rl_transport._values.items import Item


class Lost(TransportError):
    """A stored record whose bytes nobody can reach any more."""


Unread: TypeAlias = Gone | Lost | Damaged
"""Why a record gives no item, where that is not the reader's fault."""


def drop_reason(outcome: Item | TransportError) -> str | None:
    """The counter under which an item is dropped, if it is. All objects have this one policy.

    Only what no reader can ever read is dropped. A fault of this reader, such as a missing
    `allow_pickle`, class or GPU, costs no data.
    """
    if isinstance(outcome, Lost):
        return "dropped_lost"
    return "dropped_corrupt" if isinstance(outcome, Damaged) else None


def is_readers_fault(outcome: Item | TransportError) -> bool:
    return isinstance(outcome, CodecError) and not isinstance(outcome, Damaged)


def unreadable(what: str, fault: Any) -> CodecError:
    """The error for a fault of this reader."""
    error = CodecError(f"{what} stays stored, but cannot be read here: {fault}")
    error.__cause__ = fault.__cause__
    return error


class Reading(NamedTuple):
    """How a caller wants its values."""

    copy: bool = True
    device: Any = None
    allocate: Callable[[int], Bytes] = buffers.allocate
    """Gives the memory into which a payload is read from Redis."""


def reading(copy: bool, device: Any) -> Reading:
    if device is not None:
        try:
            import torch

            device = torch.device(device)
        except ImportError:
            if device != "cpu":
                raise ValueError(f"device={device!r} needs torch, which is not installed") from None
            device = None
        except unless_interrupt(RuntimeError) as error:
            raise ValueError(f"device: {error}") from None
    return Reading(bool(copy), device)


class _Outside(NamedTuple):
    """A payload that has yet to be read: one frame, or those at the `spans` of a bundle."""

    place: Location
    spans: list[slice]

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.spans) or 1

    @property
    def extent(self) -> slice | None:
        return slice(self.spans[0].start, self.spans[-1].stop) if self.spans else None


class Reader:
    """Loads and decodes one object's records. `name_of` gives an item's name for errors."""

    def __init__(
        self,
        client: ObjectClient,
        name_of: Callable[[Any], str] | None = None,
        decode: Callable[..., Any] = decode,
        *,
        unpacks: bool = True,
    ) -> None:
        """Without `unpacks`, payloads are raw bytes, which may look like anything."""
        self._unpacks = unpacks
        self._client = client
        self._decode = decode
        self.name_of = name_of or (lambda key: f"item {key} of {client.title}")

    @property
    def data_signal(self) -> Signal:
        return self._client.signal("data", counter="reader_wait_us")

    def load(
        self, keys: Sequence[Any], records: Sequence[bytes | None], how: Reading
    ) -> list[Item | Unread]:
        """For each record its item, or why there is none. Raises for a fault of this reader."""
        outcomes = self.try_to_load(keys, records, how)
        self.check(keys, outcomes)
        return cast(list[Item | Unread], outcomes)

    def check(self, keys: Sequence[Any], outcomes: list[Item | TransportError]) -> None:
        for key, outcome in zip(keys, outcomes, strict=True):
            if type(outcome) is not Item and is_readers_fault(outcome):
                raise unreadable(self.name_of(key), outcome)

    def try_to_load(
        self, keys: Sequence[Any], records: Sequence[bytes | None], how: Reading
    ) -> list[Item | TransportError]:
        """Like `load`, but a fault of this reader is one more reason in the list."""
        picks = zip(records, repeat(0), repeat(1), keys, repeat(0), strict=False)
        return self.load_picks(list(chain.from_iterable(picks)), how)[1]

    def load_picks(
        self, picks: list[Any], how: Reading
    ) -> tuple[list[Any], list[Item | TransportError]]:
        """The keys and the outcomes of the picks that bundles.lua describes."""
        keys: list[Any] = []
        results: list[Any] = []
        elsewhere: dict[int, _Outside] = {}
        decode = self._decoder(how)
        for record, position, count, key, stride in zip(*[iter(picks)] * 5, strict=True):
            at = len(results)
            keys += (key,) if count == 1 else range(key, key + count * stride, stride)
            try:
                if record is None:
                    raise Lost("its record is missing")
                if record[:1] == BUNDLE_START:
                    labels, spans, place = unpack_bundle(record, position, count)
                    results += map(Item, repeat(None), keys[at:], *zip(*labels, strict=True))
                    if isinstance(place, bytes):
                        self._fill_bundle(results, at, memoryview(place), spans, 0, decode)
                else:
                    worker, version, steps, attempt, place = unpack_record(record)
                    value, spans = None, []
                    if isinstance(place, bytes):
                        is_packed = place[:3] != MAGIC and self._is_packed(place)
                        value = decode(unpacked(place) if is_packed else bytearray(place))
                    results += [Item(value, key, worker, version, steps, attempt)] * count
                if not isinstance(place, bytes):
                    elsewhere[at] = _Outside(place, spans)
            except (CodecError, Lost) as error:
                results[at:] = [error] * count
        if elsewhere:
            self._gather(elsewhere, results, how)
        return keys, results

    def _decoder(self, how: Reading) -> Callable[..., Any]:
        allow_pickle, device = self._client.membership.allow_pickle, how.device
        if allow_pickle or device is not None:
            return functools.partial(self._decode, allow_pickle=allow_pickle, device=device)
        return self._decode

    def _fill_bundle(
        self, results: list[Any], at: int, data: Any, spans: list[slice], offset: int, decode: Any
    ) -> None:
        """Each value gets a copy of its own frame, so that it does not keep the others alive.

        `data` starts at `offset` in the bundle.
        """
        for index, span in enumerate(spans, at):
            frame = data[span.start - offset : span.stop - offset]
            try:
                if len(frame) < buffers.SMALLEST_POOLED:
                    results[index].value = decode(bytearray(frame))
                else:
                    results[index].value = decode(buffers.copy_of(frame))
            except CodecError as error:
                results[index] = error

    def _is_packed(self, data: Any) -> bool:
        return self._unpacks and is_packed(data)

    def await_move(self, record: bytes) -> None:
        """Have a payload that is out of reach moved into Redis. Raises `Gone` or `Lost`."""
        *_, place = unpack_record(record)
        pending, results = {0: _Outside(place, [])} if isinstance(place, Location) else {}, [Gone()]
        for _ in self._rounds(pending):
            if self._locate(pending, results):
                return
            if not pending:
                raise results[0]

    def _rounds(self, pending: dict[int, _Outside]) -> Iterator[None]:
        def describe(elapsed: str) -> str:
            count = sum(each.count for each in pending.values())
            return (
                f"{count} items of {self._client.title} lie in memory that this process "
                f"cannot reach, and after {elapsed} no member has moved them into Redis. Their "
                "writer is busy, or has just died"
            )

        return rounds(self.data_signal, describe)

    def _gather(self, pending: dict[int, _Outside], results: list[Any], how: Reading) -> None:
        for _ in self._rounds(pending):
            moved = True
            while moved:
                self._read(pending, results, how)
                moved = bool(pending) and self._locate(pending, results)
            if not pending:
                return

    def _read(self, pending: dict[int, _Outside], results: list[Any], how: Reading) -> None:
        """Fill in the values that can be reached, and take them out of `pending`."""
        member = self._client.seat().member
        payloads = Payloads.of(member)
        in_redis = {at: each for at, each in pending.items() if each.place.carrier == "redis"}
        wanted = [(each.place, each.extent) for each in in_redis.values()]
        found = dict(zip(in_redis, chunks.read(member, wanted, how.allocate), strict=True))
        decode = self._decoder(how)
        for at, (place, spans) in list(pending.items()):
            gpu_data, is_view = None, place.carrier == "shm" and not how.copy
            if place.carrier == "redis":
                data = found.pop(at)
            elif place.carrier == "shm":
                data = payloads.mappings.read(place, copy=how.copy and not spans)
            else:
                data, gpu_data = payloads.gpu_mappings.read(place, copy=how.copy) or (None, None)
            if data is None:
                continue
            del pending[at]
            for item in results[at : at + (len(spans) or 1)]:
                item.via = place.carrier
            if spans and not is_view:
                offset = spans[0].start if place.carrier == "redis" else 0
                self._fill_bundle(results, at, data.data, spans, offset, decode)
                continue
            for index, frame in enumerate([data[span] for span in spans] or [data], at):
                try:
                    was_packed = self._is_packed(frame)
                    results[index].value = decode(
                        unpacked(frame) if was_packed else frame,
                        shared=is_view and not was_packed,
                        gpu_data=gpu_data,
                    )
                except CodecError as error:
                    results[index] = error

    def _locate(self, pending: dict[int, _Outside], results: list[Any]) -> bool:
        """Ask the ledger about what could not be read. Returns whether any has a new place."""
        # This comes first, since a writer lets go of a payload once the ledger has its new place.
        gpu_mappings = Payloads.of(self._client.seat().member).gpu_mappings
        held = {at for at, each in pending.items() if gpu_mappings.writer_still_holds(each.place)}
        tried = [str(each.place) for each in pending.values()]
        replies = [self._client.call(scripts.LOCATE, page) for page in pages(tried)]
        fates = [fate for reply in replies for fate in reply.fates]
        moved = False
        for (at, each), fate in zip(list(pending.items()), fates, strict=True):
            if fate == b"moving" or (fate == b"lost" and at in held):
                continue
            del pending[at]
            try:
                if fate == b"freed":
                    raise Gone("it was freed while it was being read")
                if fate == b"lost":
                    raise Lost(_WHY_LOST[each.place.carrier])
                place = parse_location(fate.decode(errors="replace"))
                pending[at], moved = each._replace(place=place), True
            except (Gone, Lost, Damaged) as error:
                results[at : at + each.count] = [error] * each.count
        return moved


_WHY_LOST = {
    "redis": "its bytes are missing from Redis, which may have evicted them",
    "shm": "it lay in shared memory that no living member can reach",
    "cuda": "it lay in the GPU memory of a writer that has died",
}
