"""Turns groups into batches of single experiences."""

import collections
import logging
import math
import operator
import threading
import time
from typing import Any

import rl_transport as rt
from rl_transport._awaiting.blocking import on_thread
from rl_transport.compat._popping import InUse
from rl_transport.compat.trinity._experience import is_stale
from rl_transport.compat.trinity._stores import Store

_log = logging.getLogger(__name__)


class ReadAhead:
    """What this process has read ahead. A group stays stored until all of it is trained on."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._groups: collections.deque[tuple[rt.Batch, list[Any]]] = collections.deque()
        self._in_use = InUse()
        self._filling = threading.Lock()
        self._lock = threading.Lock()

    async def get(self, batch_size: int, timeout: float, min_model_version: float) -> list[Any]:
        """A full batch, or none after `timeout`. Raises `StopAsyncIteration` at the end."""
        if operator.index(batch_size) < 0:
            raise ValueError(f"batch_size cannot be negative, as {batch_size} is")
        min_version = math.ceil(min_model_version) if min_model_version > 0 else None
        deadline = time.monotonic() + timeout
        await on_thread(self._in_use.acknowledge)  # to ask again is to be done with the last batch
        # Experiences are taken out with no await before the return, so cancelling loses none.
        while (batch := self._pop(batch_size, min_version)) is None:
            try:
                await on_thread(lambda: self._fill(batch_size, min_version))
            except rt.Finished:
                if (batch := self._pop(batch_size, min_version)) is not None:
                    return batch
                self._drop_remainder()
                raise StopAsyncIteration("the queue is closed, and has no full batch") from None
            except rt.Timeout as error:
                if time.monotonic() >= deadline:
                    _log.error(
                        "only %d of %d experiences have come in %g s; they are kept for the next "
                        "read. Lately: %s",
                        *(self._size(), batch_size, timeout, error),
                    )
                    return []
        return batch

    def _size(self) -> int:
        with self._lock:
            return sum(len(rest) for _, rest in self._groups)

    def _fill(self, wanted: int, min_version: int | None) -> None:
        with self._filling:
            if self._size() < wanted:
                batch = self._store.take(min_version)
                with self._lock:
                    self._groups.append((batch, list(batch[0].value)))

    def _pop(self, count: int, min_version: int | None) -> list[Any] | None:
        with self._lock:
            for _, rest in self._groups if min_version is not None else ():
                rest[:] = [each for each in rest if not is_stale(each, min_version)]
            if sum(len(rest) for _, rest in self._groups) < count:
                return None
            batch: list[Any] = []
            while len(batch) < count:
                source, rest = self._groups[0]
                room = count - len(batch)
                batch += rest[:room]
                del rest[:room]
                if not rest:
                    self._in_use.add(source)
                    self._groups.popleft()
            return batch

    def _drop_remainder(self) -> None:
        with self._lock:
            while self._groups:
                self._in_use.add(self._groups.popleft()[0])
        self._in_use.acknowledge()
