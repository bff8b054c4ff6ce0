"""The experience queue: `QueueWrapper` in version 0.2, and `QueueStorage` in 0.6."""

import copy
import dataclasses
import importlib
import logging
from collections.abc import Mapping
from typing import Any

import rl_transport as rt
from rl_transport._awaiting.blocking import on_thread
from rl_transport.compat._popping import shared
from rl_transport.compat._remote import RemoteHandle
from rl_transport.compat.trinity import _experience
from rl_transport.compat.trinity._database import URL_PREFIXES, Rows
from rl_transport.compat.trinity._file import SUFFIXES, Lines
from rl_transport.compat.trinity._handle import AwaitedHandle
from rl_transport.compat.trinity._place import budget, default_path, installation, object_name
from rl_transport.compat.trinity._priorities import priority_function
from rl_transport.compat.trinity._read_ahead import ReadAhead
from rl_transport.compat.trinity._stores import Fifo, Prioritized, Store

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Replay:
    """The host's settings for priorities and reuse."""

    function: str
    arguments: Mapping[str, Any] = dataclasses.field(hash=False)
    default_decay: float
    cooldown: float | None


@dataclasses.dataclass(frozen=True)
class _Plan:
    """All that a process needs to open the queue. Equal plans share their handles."""

    name: str
    capacity: int
    replay: _Replay | None
    budget: Mapping[str, Any] = dataclasses.field(hash=False)


def _open(run: rt.Run, plan: _Plan) -> tuple[Store, ReadAhead]:
    _experience.register_experience_types()
    store: Store
    if (replay := plan.replay) is None:
        store = Fifo(run, plan.name, plan.capacity, **plan.budget)
    else:
        priority = priority_function(replay.function, replay.arguments, replay.default_decay)
        store = Prioritized(run, plan.name, plan.capacity, priority, replay.cooldown, **plan.budget)
    return store, ReadAhead(store)


class _Queue:
    """What the queues of both versions have in common. It holds no connection, so it pickles."""

    _mirror: Lines | Rows | None = None

    def __init__(self, storage_config: Any, capacity: int, replay: _Replay | None) -> None:
        self.capacity = capacity
        self._site = installation.current()
        self._plan = _Plan(object_name("queue", storage_config), capacity, replay, dict(budget))
        self._opened()

    async def acquire(self) -> int:
        """Count one more writer. Returns how many there are."""
        return await on_thread(self._opened()[0].users.acquire)

    async def release(self) -> int:
        """Count one writer less. Returns how many are left; at 0 the queue closes."""
        return await on_thread(self._opened()[0].users.release)

    def length(self) -> int:
        """How many groups wait."""
        return self._opened()[0].length()

    def _opened(self) -> tuple[Store, ReadAhead]:
        return shared(_open, self._site.connect(), self._plan)

    def _mirror_to_file(self, path: str) -> None:
        if path.endswith(SUFFIXES):
            self._mirror = Lines(path)
        else:
            _log.warning("%s has no mirror: its path is no SQL URL or JSON file", self._plan.name)

    async def _put(self, group: list[Any]) -> None:
        if not isinstance(group, list | tuple):
            raise TypeError(f"a group must be a list of experiences, not {type(group).__name__}")
        store = self._opened()[0]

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
            replay = _Replay(function, arguments, 0.1, storage_config.reuse_cooldown_time)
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
        return await self._opened()[1].get(batch_size, timeout, 0)


class QueueStorage(_Queue):
    """Takes and gives the bytes of `Experience.serialize_many`.

    Those hold a pickle, so they never leave their process: the experiences themselves travel.
    """

    def __init__(self, config: Any) -> None:
        settings, replay = config.replay_buffer, None
        if settings is not None and settings.enable:
            arguments = dict(settings.priority_fn_args or {})
            replay = _Replay(settings.priority_fn, arguments, 2.0, settings.reuse_cooldown_time)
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
        batch = await self._opened()[1].get(batch_size, timeout, min_model_version)
        serialized: bytes = _experience_class().serialize_many(batch)
        return serialized


def _experience_class() -> Any:
    return importlib.import_module(_experience.MODULE).Experience
