"""Trinity-RFT's buffers, of versions 0.2 and 0.6. docs/migration/trinity.md has the differences."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from rl_transport.compat._host import host_module, patch
from rl_transport.compat._remote import AwaitedHandle, RemoteHandle, local
from rl_transport.compat._site import Site
from rl_transport.compat.trinity._database import DBWrapper
from rl_transport.compat.trinity._file import FileWrapper
from rl_transport.compat.trinity._queue import QueueStorage, QueueWrapper
from rl_transport.compat.trinity._storage import installation

__all__ = ["DBWrapper", "FileWrapper", "QueueStorage", "QueueWrapper", "install"]

_WAITING_METHODS = [
    ("trinity.buffer.reader.queue_reader", "QueueReader", "read_async"),
    ("trinity.buffer.reader.sql_reader", "SQLReader", "read_async"),
    ("trinity.buffer.writer.queue_writer", "QueueWriter", "write_async"),
    ("trinity.buffer.writer.sql_writer", "SQLWriter", "write_async"),
]


def install(
    url: str | None = None,
    run: str | None = None,
    allow_pickle: bool = False,
    *,
    max_bytes: int | str | None = None,
    heartbeat_timeout: float = 30.0,
) -> None:
    """Make Trinity-RFT use these storages. Call it in each process that makes a reader or writer.

    `max_bytes` (2 GiB unless stored otherwise) bounds each queue.
    """
    installation.site = Site(url, run, allow_pickle, heartbeat_timeout)
    installation.max_bytes = max_bytes
    patch("trinity.buffer.storage.queue", QueueStorage=QueueStorage)
    if patch(
        "trinity.buffer.ray_wrapper",
        QueueWrapper=QueueWrapper,
        DBWrapper=DBWrapper,
        FileWrapper=FileWrapper,
    ):
        for module, class_name, name in _WAITING_METHODS:
            owner = getattr(host_module(module), class_name, None)
            method = getattr(owner, name, None)
            if method is not None and not hasattr(method, "__wrapped__"):
                setattr(owner, name, _awaiting(method))


def _awaiting(method: Callable[..., Any]) -> Callable[..., Any]:
    """The host's async method, run with awaited handles.

    Version 0.2 gives the same handle's replies to `ray.get` in its other methods.
    """

    @functools.wraps(method)
    async def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        twin = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, RemoteHandle):
                setattr(twin, name, AwaitedHandle(local(value)))
        return await method(twin, *arguments, **keywords)

    return call
