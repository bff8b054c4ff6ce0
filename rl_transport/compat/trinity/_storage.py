"""What every storage has: a name, a path, and users, the last of whom closes it."""

import contextlib
import os
import sys
import threading
from typing import Any

import rl_transport as rt
from rl_transport.compat._remote import RemoteHandle
from rl_transport.compat._site import Installation

installation = Installation()


def object_name(kind: str, storage_config: Any) -> str:
    """The name that the host's actor would have had, within its Ray namespace."""
    namespace = getattr(storage_config, "ray_namespace", None)
    ray = sys.modules.get("ray")
    if not namespace and ray is not None and ray.is_initialized():
        namespace = ray.get_runtime_context().namespace
    name = f"{kind}-{storage_config.name}"
    return f"{namespace}/{name}" if namespace else name


def default_path(storage_config: Any, config: Any, suffix: str) -> str:
    if getattr(config, "cache_dir", None) is None:
        raise ValueError(
            f"storage {storage_config.name!r} needs a path, or a cache_dir to put it in"
        )
    return os.path.join(config.cache_dir, f"{storage_config.name}{suffix}")


class Users:
    """Counts them as the producers of a queue, so one that dies is no longer counted."""

    def __init__(self, queue: rt.Queue) -> None:
        self._queue = queue
        self._blocks: list[contextlib.ExitStack] = []
        self._lock = threading.Lock()

    @property
    def closed(self) -> bool:
        return bool(self._queue.stats()["finished"])

    def acquire(self) -> int:
        with self._lock:
            block = contextlib.ExitStack()
            try:
                block.enter_context(self._queue.producer())
            except rt.Finished:
                raise rt.Finished(
                    f"{self._queue.name} has been released by all its users, and is closed; "
                    "give each launch a run name of its own"
                ) from None
            self._blocks.append(block)
            return int(self._queue.stats()["producers"])

    def release(self) -> int:
        with self._lock:
            if self._blocks:
                self._blocks.pop().close()
            count = int(self._queue.stats()["producers"])
            if not count:  # the queue itself would wait for a dead producer's replacement
                self._queue.finish()
            return count


def _named_users(run: rt.Run, name: str) -> Users:
    return Users(rt.Queue(run, name))


class Counted:
    """A storage outside Redis. With `wrap_in_ray`, all wrappers of one name share their count."""

    def __init__(self, kind: str, storage_config: Any) -> None:
        self._site = installation.current() if storage_config.wrap_in_ray else None
        self._name = object_name(kind, storage_config)
        self._count = 0
        self._closed = False

    @classmethod
    def get_wrapper(cls, storage_config: Any, config: Any) -> Any:
        wrapper = cls(storage_config, config)
        return RemoteHandle(wrapper) if storage_config.wrap_in_ray else wrapper

    def acquire(self) -> int:
        if (users := self._users()) is not None:
            return users.acquire()
        self._count += 1
        return self._count

    def release(self) -> int:
        if (users := self._users()) is not None:
            return users.release()
        self._count = max(self._count - 1, 0)
        self._closed |= not self._count
        return self._count

    def _is_closed(self) -> bool:
        return self._closed if (users := self._users()) is None else users.closed

    def _users(self) -> Users | None:
        if self._site is None:
            return None
        return self._site.shared(_named_users, self._name)
