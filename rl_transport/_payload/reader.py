"""The one way in which records become items, wherever their bytes have got to."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

from rl_transport._base.errors import CodecError, Damaged, Gone, TransportError
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._payload import chunks, scripts
from rl_transport._payload.payloads import Payloads
from rl_transport._payload.record import Location, parse_location, unpack_record
from rl_transport._run.client import ObjectClient
from rl_transport._run.scripts import pages
from rl_transport._run.waiting import Signal, rounds
from rl_transport._values.codec import Bytes, buffers, decode
from rl_transport._values.codec.compression import is_packed, unpacked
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
        for key, outcome in zip(keys, outcomes, strict=True):
            if type(outcome) is not Item and is_readers_fault(outcome):
                raise unreadable(self.name_of(key), outcome)
        return cast(list[Item | Unread], outcomes)

    def try_to_load(
        self, keys: Sequence[Any], records: Sequence[bytes | None], how: Reading
    ) -> list[Item | TransportError]:
        """Like `load`, but a fault of this reader is one more reason in the list."""
        results: list[Any] = []
        elsewhere: dict[int, Location] = {}
        allow_pickle, device = self._client.membership.allow_pickle, how.device
        for key, record in zip(keys, records, strict=True):
            try:
                if record is None:
                    raise Lost("its record is missing")
                worker, version, steps, attempt, place = unpack_record(record)
                value = None
                if isinstance(place, bytes):
                    data = unpacked(place) if self._is_packed(place) else bytearray(place)
                    value = self._decode(data, allow_pickle=allow_pickle, device=device)
                else:
                    elsewhere[len(results)] = place
                results.append(Item(value, key, worker, version, steps, attempt))
            except (CodecError, Lost) as error:
                results.append(error)
        if elsewhere:
            self._gather(elsewhere, results, how)
        return results

    def _is_packed(self, data: Any) -> bool:
        return self._unpacks and is_packed(data)

    def await_move(self, record: bytes) -> None:
        """Have a payload that is out of reach moved into Redis. Raises `Gone` or `Lost`."""
        *_, place = unpack_record(record)
        pending, results = {0: place} if isinstance(place, Location) else {}, [Gone()]
        for _ in self._rounds(pending):
            if self._locate(pending, results):
                return
            if not pending:
                raise results[0]

    def _rounds(self, pending: dict[int, Location]) -> Iterator[None]:
        def describe(elapsed: str) -> str:
            return (
                f"{len(pending)} items of {self._client.title} lie in memory that this process "
                f"cannot reach, and after {elapsed} no member has moved them into Redis. Their "
                "writer is busy, or has just died"
            )

        return rounds(self.data_signal, describe)

    def _gather(self, pending: dict[int, Location], results: list[Any], how: Reading) -> None:
        for _ in self._rounds(pending):
            moved = True
            while moved:
                self._read(pending, results, how)
                moved = bool(pending) and self._locate(pending, results)
            if not pending:
                return

    def _read(self, pending: dict[int, Location], results: list[Any], how: Reading) -> None:
        """Fill in the values that can be reached, and take them out of `pending`."""
        member = self._client.seat().member
        payloads = Payloads.of(member)
        in_redis = [index for index, place in pending.items() if place.carrier == "redis"]
        fetched = chunks.read(member, [pending[index] for index in in_redis], how.allocate)
        found: dict[int, Bytes | None] = dict(zip(in_redis, fetched, strict=True))
        for index, place in list(pending.items()):
            gpu_data = None
            if place.carrier == "redis":
                data = found.pop(index)
            elif place.carrier == "shm":
                data = payloads.mappings.read(place, copy=how.copy)
            else:
                data, gpu_data = payloads.gpu_mappings.read(place, copy=how.copy) or (None, None)
            if data is None:
                continue
            del pending[index]
            try:
                results[index].via = place.carrier
                was_packed = self._is_packed(data)
                results[index].value = self._decode(
                    unpacked(data) if was_packed else data,
                    shared=place.carrier == "shm" and not (how.copy or was_packed),
                    allow_pickle=self._client.membership.allow_pickle,
                    device=how.device,
                    gpu_data=gpu_data,
                )
            except CodecError as error:
                results[index] = error

    def _locate(self, pending: dict[int, Location], results: list[Any]) -> bool:
        """Ask the ledger about what could not be read. Returns whether any has a new place."""
        tried = [str(place) for place in pending.values()]
        replies = [self._client.call(scripts.LOCATE, page) for page in pages(tried)]
        fates = [fate for reply in replies for fate in reply.fates]
        gpu_mappings = Payloads.of(self._client.seat().member).gpu_mappings
        moved = False
        for (index, place), fate in zip(list(pending.items()), fates, strict=True):
            if fate == b"moving" or (fate == b"lost" and gpu_mappings.writer_still_holds(place)):
                continue
            del pending[index]
            if fate == b"freed":
                results[index] = Gone("it was freed while it was being read")
            elif fate == b"lost":
                results[index] = Lost(_WHY_LOST[place.carrier])
            else:
                try:
                    pending[index], moved = parse_location(fate.decode(errors="replace")), True
                except Damaged as error:
                    results[index] = error
        return moved


_WHY_LOST = {
    "redis": "its bytes are missing from Redis, which may have evicted them",
    "shm": "it lay in shared memory that no living member can reach",
    "cuda": "it lay in the GPU memory of a writer that has died",
}
