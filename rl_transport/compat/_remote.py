"""Ray's `.remote(...)` spelling for objects whose state is in Redis, and so need no actor.

A method runs in its caller, and has finished or raised when `.remote` returns. Calls therefore
keep their order, and the error of a call whose result nobody reads is not lost. The exception is
an `async` method in a process without Ray: it runs on a thread, and its reply has the outcome.
"""

import asyncio
import concurrent.futures
import functools
import inspect
import sys
from collections.abc import Callable, Coroutine, Generator
from types import SimpleNamespace
from typing import Any

from rl_transport._awaiting.calls import on_thread
from rl_transport._awaiting.own_loop import TaskOnThread


class Reply(concurrent.futures.Future[Any]):
    """Stands in for an ObjectRef where Ray is not running. Await it, or call `result()`."""

    def __await__(self) -> Generator[Any, None, Any]:
        return asyncio.wrap_future(self).__await__()


class RemoteHandle:
    """Offers the methods of `target` as `handle.method.remote(...)`. Pickles if `target` does."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_target":
            raise AttributeError(name)
        method = getattr(self._target, name)
        if not callable(method):
            raise AttributeError(f"{type(self._target).__name__}.{name} is not a method")
        return _remote(functools.partial(_call, method))

    def __repr__(self) -> str:
        return f"<RemoteHandle of {self._target!r}>"


class AwaitedHandle(RemoteHandle):
    """On an event loop, `handle.method.remote(...)` gives a future, which `ray.get` cannot take.

    It is for calls that the host awaits, and that must leave its loop running while they wait.
    """

    def __getattr__(self, name: str) -> Any:
        blocking = super().__getattr__(name)
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return blocking
        return SimpleNamespace(remote=functools.partial(_as_future, getattr(self._target, name)))


class Remotable:
    """Gives a class `Class.remote(...)` and `Class.options(...).remote(...)`."""

    @classmethod
    def remote(cls, *arguments: Any, **keywords: Any) -> RemoteHandle:
        return RemoteHandle(cls(*arguments, **keywords))

    @classmethod
    def options(cls, **ignored: Any) -> Any:
        """Nothing is scheduled, so Ray's options have no effect."""
        return _remote(cls.remote)


def local(handle: Any) -> Any:
    """The object behind a RemoteHandle. Anything else is returned as it is."""
    return handle._target if isinstance(handle, RemoteHandle) else handle


def _remote(call: Callable[..., Any]) -> Any:
    return SimpleNamespace(remote=call, options=lambda **ignored: _remote(call))


def _call(method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    ray = sys.modules.get("ray")
    if ray is not None and not ray.is_initialized():
        ray = None  # putting a value would start Ray

    def resolved(value: Any) -> Any:
        if ray is not None and isinstance(value, ray.ObjectRef):
            return ray.get(value)
        return value.result() if isinstance(value, Reply) else value

    result = method(*map(resolved, arguments), **{k: resolved(v) for k, v in keywords.items()})
    if inspect.iscoroutine(result):
        reply = _start(result)
    else:
        reply = Reply()
        reply.set_result(result)
    return reply if ray is None else ray.put(reply.result())


def _start(coroutine: Coroutine[Any, Any, Any]) -> Reply:
    """Run it on a loop of its own, as the caller's loop may be the one that waits for it."""
    reply = Reply()

    def settle(task: "asyncio.Task[Any]") -> None:
        if reply.set_running_or_notify_cancel():
            try:
                reply.set_result(task.result())
            except BaseException as error:
                reply.set_exception(error)

    running = TaskOnThread("remote", coroutine, settle)
    reply.add_done_callback(lambda _: running.cancel())
    return reply


def _as_future(method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    if inspect.iscoroutinefunction(method):
        return asyncio.ensure_future(method(*arguments, **keywords))

    def call() -> Any:
        try:
            return method(*arguments, **keywords)
        except StopIteration:  # a coroutine cannot raise this one
            raise StopAsyncIteration from None

    return asyncio.shield(on_thread(call))  # a cancelled caller does not wait for a long read
