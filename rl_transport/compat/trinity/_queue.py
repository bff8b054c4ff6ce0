"""The experience queue: `QueueWrapper` in version 0.2, and `QueueStorage` in 0.6."""

import collections
import copy
import dataclasses
import importlib
import logging
import math
import operator
import threading
import time
from collections.abc import Mapping
from typing import Any

import rl_transport as rt
from rl_transport._awaiting.calls import on_thread
from rl_transport.compat._popping import InUse
from rl_transport.compat._remote import AwaitedHandle, RemoteHandle
from rl_transport.compat.trinity import _experience
from rl_transport.compat.trinity._database import URL_PREFIXES, Rows
from rl_transport.compat.trinity._file import SUFFIXES, Lines
from rl_transport.compat.trinity._storage import default_path, installation, object_name
from rl_transport.compat.trinity._stores import Fifo, Prioritized, Replay

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Plan:
    """All that a process needs to open the queue. Equal plans share their handles."""

    name: str
    capacity: int
    replay: Replay | None
    budget: Mapping[str, Any] = dataclasses.field(hash=False)


class _Opened:
    """This process's store, whose groups it reads ahead and turns into batches of experiences.

    A group stays stored until all of it is trained on.
    """

    def __init__(self, run: rt.Run, plan: _Plan) -> None:
        _experience.register_experience_types()
        self.store: Fifo | Prioritized
        if plan.replay is None:
            self.store = Fifo(run, plan.name, plan.capacity, **plan.budget)
        else:
            self.store = Prioritized(run, plan.name, plan.capacity, plan.replay, **plan.budget)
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
                batch = self.store.take(min_version)
                with self._lock:
                    self._groups.append((batch, list(batch[0].value)))

    def _pop(self, count: int, min_version: int | None) -> list[Any] | None:
        with self._lock:
            for _, rest in self._groups if min_version is not None else ():
                rest[:] = [each for each in rest if not _experience.is_stale(each, min_version)]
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


class _Queue:
    """What the queues of both versions have in common. It holds no connection, so it pickles."""

    _mirror: Lines | Rows | None = None

    def __init__(self, storage_config: Any, capacity: int, replay: Replay | None) -> None:
        self.capacity = capacity
        self._site = installation.current()
        name = object_name("queue", storage_config)
        self._plan = _Plan(name, capacity, replay, installation.budget)
        self._opened()

    async def acquire(self) -> int:
        """Count one more writer. Returns how many there are."""
        return await on_thread(self._opened().store.users.acquire)

    async def release(self) -> int:
        """Count one writer less. Returns how many are left; at 0 the queue closes."""
        return await on_thread(self._opened().store.users.release)

    def length(self) -> int:
        """How many groups wait."""
        return self._opened().store.length()

    def _opened(self) -> _Opened:
        return self._site.shared(_Opened, self._plan)

    def _mirror_to_file(self, path: str) -> None:
        if path.endswith(SUFFIXES):
            self._mirror = Lines(path)
        else:
            _log.warning("%s has no mirror: its path is no SQL URL or JSON file", self._plan.name)

    async def _put(self, group: list[Any]) -> None:
        if not isinstance(group, list | tuple):
            raise TypeError(f"a group must be a list of experiences, not {type(group).__name__}")
        store = self._opened().store

        def attempt() -> bool:
            try:
                store.put(list(group))
            except rt.Timeout:
                return False
            if self._mirror is not None:
                self._mirror.write(group)
            return True

        while group and not await on_thread(attempt):
            pass


class QueueWrapper(_Queue):
    """Takes groups of experiences, and gives batches of single ones."""

    def __init__(self, storage_config: Any, config: Any) -> None:
        capacity, replay = storage_config.capacity, None
        if storage_config.use_priority_queue:
            capacity = min(capacity, 2 * config.train_batch_size)
            arguments = dict(storage_config.replay_buffer_kwargs)
            function = arguments.pop("priority_fn", "linear_decay")
            replay = Replay(function, arguments, 0.1, storage_config.reuse_cooldown_time)
        super().__init__(storage_config, capacity, replay)
        path = storage_config.path
        if path is None:
            path = default_path(storage_config, config, ".jsonl")
        if path.startswith(URL_PREFIXES):
            self._mirror = Rows(path, storage_config.name, config)
        else:
            self._mirror_to_file(path)

    @classmethod
    def get_wrapper(cls, storage_config: Any, config: Any) -> RemoteHandle:
        return RemoteHandle(cls(storage_config, config))

    async def put_batch(self, exp_list: list[Any]) -> None:
        """Add one group, and mirror it. Without priorities, this waits while the queue is full."""
        await self._put(exp_list)

    async def get_batch(self, batch_size: int, timeout: float) -> list[Any]:
        """A full batch, or none after `timeout`. Raises `StopAsyncIteration` at the end."""
        return await self._opened().get(batch_size, timeout, 0)


class QueueStorage(_Queue):
    """Takes and gives the bytes of `Experience.serialize_many`.

    Those hold a pickle, so they never leave their process: the experiences themselves travel.
    """

    def __init__(self, config: Any) -> None:
        settings, replay = config.replay_buffer, None
        if settings is not None and settings.enable:
            arguments = dict(settings.priority_fn_args or {})
            replay = Replay(settings.priority_fn, arguments, 2.0, settings.reuse_cooldown_time)
        super().__init__(config, config.capacity, replay)
        self.config = config
        self._sql_writer: Any = None
        if config.path and config.path.startswith(URL_PREFIXES):
            # Its tables have their own layout, and the host's tools read them.
            mirrored = copy.copy(config)
            mirrored.storage_type, mirrored.wrap_in_ray = "sql", False
            module = importlib.import_module("trinity.buffer.writer.sql_writer")
            self._sql_writer = module.SQLWriter(mirrored)
        elif config.path:
            self._mirror_to_file(config.path)

    @classmethod
    def get_wrapper(cls, config: Any) -> RemoteHandle:
        return AwaitedHandle(cls(config))

    async def put_batch(self, exp_bytes: bytes) -> None:
        """Add one group, and mirror it. Without priorities, this waits while the queue is full."""
        group = _experience_class().deserialize_many(exp_bytes)
        await self._put(group)
        if group and self._sql_writer is not None:
            await self._sql_writer.write(group)

    async def get_batch(
        self, batch_size: int, timeout: float, min_model_version: float = 0
    ) -> bytes:
        """As in `QueueWrapper`. Experiences older than `min_model_version` are dropped."""
        batch = await self._opened().get(batch_size, timeout, min_model_version)
        serialized: bytes = _experience_class().serialize_many(batch)
        return serialized


def _experience_class() -> Any:
    return importlib.import_module(_experience.MODULE).Experience
