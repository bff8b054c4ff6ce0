"""What all clients share: making items, and journalling each call with its outcome."""

import contextlib
import itertools
import random
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

import rl_transport as rt
from scripts.chaos_run.history import OK, REFUSED, UNKNOWN, Journal
from tests.signals import Interrupted, Interrupter

T = TypeVar("T")

TRAFFIC, STOPPING, DRAINING = range(3)
EXPECTED = (rt.Unavailable, rt.Timeout, rt.Full, rt.LeaseLost, rt.WorkerFailed, Interrupted)
"""What faults may cause. Any other error is a finding."""
VIAS = ("inline", "redis", "shm", "auto")


class Board(NamedTuple):
    """Memory shared with the supervisor. It has no lock that a killed client could keep."""

    phase: Any
    successes: Any
    items: Any
    holding: Any
    """Whether each client is working on a batch, or owns a launch."""
    interrupts: Any
    late: Any
    """Whether each client is asked to write after losing its lease, and has yet to do so."""


class Piece(NamedTuple):
    id: int
    checksum: int
    value: Any


def checksum(*values: Any) -> int:
    total = 0
    for _, data in values:
        total = zlib.crc32(data, total)
    return total


def verdict(error: Exception) -> dict[str, str]:
    """Only `Unavailable` and an interrupt leave it open whether a call has taken effect."""
    outcome = UNKNOWN if isinstance(error, rt.Unavailable | Interrupted) else REFUSED
    return {"outcome": outcome, "error": type(error).__name__}


def unconfirmed(error: Exception) -> Sequence[Any]:
    return error.unconfirmed if isinstance(error, rt.TransportError) else ()


def patiently(action: Callable[[], T]) -> T:
    while True:
        with contextlib.suppress(rt.Unavailable, Interrupted):
            return action()
        time.sleep(0.05)


class Client:
    def __init__(self, journal: Journal, board: Board, slot: int, life: int, seed: int) -> None:
        self.journal = journal
        self.random = random.Random(f"{seed} {life}")
        self.interrupter = Interrupter()
        self._board = board
        self._slot = slot
        self._ids = itertools.count(life * 10**8)

    @property
    def phase(self) -> int:
        return int(self._board.phase.value)

    @property
    def is_to_write_late(self) -> bool:
        return bool(self._board.late[self._slot])

    def has_written_late(self) -> None:
        self._board.late[self._slot] = False

    def call(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> T:
        """A SIGINT raises KeyboardInterrupt only in here, so it never cuts the journal short.

        That is caught, and raised as `Interrupted`.
        """
        try:
            return self.interrupter.call(function, *arguments, **keywords)
        except Interrupted:
            self._board.interrupts[self._slot] += 1
            raise

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        self._board.holding[self._slot] = True
        yield
        self._board.holding[self._slot] = False

    def release(self, batch: rt.Batch) -> None:
        patiently(lambda: self.call(batch.release))

    def rounds(self, pause: float) -> Iterator[None]:
        """A writer's turns, `pause` apart on average."""
        while self.phase == TRAFFIC:
            yield
            self.work(pause)

    def until_empty(self, handle: Any) -> Iterator[None]:
        """A reader's turns."""
        while self.phase != DRAINING or patiently(handle.stats)["items"]:
            yield

    def work(self, seconds: float) -> None:
        time.sleep(self.random.uniform(0, 2 * seconds))

    def new_id(self) -> int:
        return next(self._ids)

    def pieces(self, count: int, via: str) -> list[Piece]:
        """Mostly tiny. Some are too large for a record, and a few take more than one chunk."""
        made = []
        for _ in range(count):
            luck = self.random.random()
            size = 24 if luck > 0.01 else 9000
            if luck < 0.00003 and via != "inline":
                size = 1_100_000
            data: Any = self.random.randbytes(size)
            value: list[Any] = [
                self.new_id(),
                data if size < 100 else np.frombuffer(data, np.uint8),
            ]
            made.append(Piece(value[0], checksum(value), value))
        return made

    def offer(self, stream: str, pieces: Sequence[Piece]) -> None:
        ids, sums = [piece.id for piece in pieces], [piece.checksum for piece in pieces]
        self.journal.attempt("write", stream, ids=ids, sums=sums)

    def write(
        self, stream: str, pieces: Sequence[Piece], store: Callable[[list[Any]], Any]
    ) -> bool:
        """`store` gets the values, and returns their keys if it knows them."""
        self.offer(stream, pieces)
        try:
            keys = self.call(store, [piece.value for piece in pieces])
        except EXPECTED as error:
            stored = len(pieces) - len(unconfirmed(error)) if unconfirmed(error) else 0
            self.journal.outcome(**verdict(error), stored=stored)
            return False
        self.confirmed(len(pieces), keys if isinstance(keys, list) else [])
        return True

    def write_later(
        self, stream: str, pieces: Sequence[Piece], store: Callable[[Any], Any], handle: Any
    ) -> None:
        """`store` writes one value with confirm=False."""
        self.offer(stream, pieces)
        keys, failure, interrupt = [], None, None
        try:
            for piece in pieces:
                keys.append(self.call(store, piece.value))
        except Interrupted as error:
            interrupt = error
        except EXPECTED as error:
            failure = error
        while True:
            try:
                self.call(handle.flush)
            except Interrupted:
                continue
            except EXPECTED as error:
                failure = error
            break
        known = keys if isinstance(handle, rt.RolloutPublisher) else []
        if ending := interrupt or failure:
            # After an interrupt, `unconfirmed` may also list the value that has no key.
            stored = max(0, len(keys) - len(unconfirmed(failure or ending)))
            self.journal.outcome(**verdict(ending), stored=stored, keys=known)
        else:
            self.confirmed(len(pieces), known)

    def confirmed(self, count: int, keys: list[int], **fields: Any) -> None:
        self.journal.outcome(OK, keys=keys, **fields)
        self._board.items[self._slot] += count
        self.succeeded()

    def succeeded(self) -> None:
        self._board.successes[self._slot] += 1

    def read(
        self,
        stream: str,
        take: Callable[[], rt.Batch],
        cells: Callable[[Any], Sequence[Any]] = lambda value: [value],
        asked: int = 0,
    ) -> tuple[rt.Batch, list[int]] | None:
        """Works on the batch before summing it, so that views have time to go wrong."""
        self.journal.attempt("read", stream, asked=asked)
        try:
            batch = self.call(take)
        except EXPECTED as error:
            self.journal.outcome(**verdict(error))
            self.work(0.05)
            return None
        if stream != "replay":  # whose items are used up already
            with self.holding():
                self.work(0.04)
        rows = [cells(item.value) for item in batch]
        ids, sums = [row[-1][0] for row in rows], [checksum(*row) for row in rows]
        vias = Counter(item.via for item in batch)
        self.journal.outcome(OK, ids=ids, sums=sums, keys=batch.keys, vias=vias)
        self.succeeded()
        return batch, ids

    def settle(self, stream: str, batch: rt.Batch, ids: list[int]) -> None:
        if self.random.random() < 0.03:
            self.release(batch)
            return
        while True:
            self.journal.attempt("ack", stream, ids=ids)
            try:
                self.call(batch.ack)
            except (rt.Unavailable, rt.LeaseLost, Interrupted) as error:
                self.journal.outcome(**verdict(error))
                if isinstance(error, rt.LeaseLost):
                    return
                time.sleep(0.05)
            else:
                self.journal.outcome(OK)
                return

    def how(self) -> dict[str, Any]:
        return {"timeout": 2, "copy": self.random.random() < 0.7}
