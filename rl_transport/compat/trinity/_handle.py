"""Calls that the host awaits, and that must leave its event loop running while they wait."""

import asyncio
import copy
import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from rl_transport._awaiting.blocking import on_thread
from rl_transport.compat._remote import RemoteHandle, local


class AwaitedHandle(RemoteHandle):
    """On an event loop, `handle.method.remote(...)` gives a future, which `ray.get` cannot take."""

    def __getattr__(self, name: str) -> Any:
        blocking = super().__getattr__(name)
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return blocking
        return SimpleNamespace(remote=functools.partial(_start, getattr(self._target, name)))


def _start(method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    if inspect.iscoroutinefunction(method):
        return asyncio.ensure_future(method(*arguments, **keywords))

    def call() -> Any:
        try:
            return method(*arguments, **keywords)
        except StopIteration:  # a coroutine cannot raise this one
            raise StopAsyncIteration from None

    return asyncio.shield(on_thread(call))  # a cancelled caller does not wait for a long read


def awaiting(method: Callable[..., Any]) -> Callable[..., Any]:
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
