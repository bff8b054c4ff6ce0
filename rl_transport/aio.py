"""The same objects with awaited methods, usable from any number of event loops.

Calls share a few threads, and one that waits holds none. A cancelled read stops waiting and gives
back what it had claimed; a cancelled write may have been stored. A handle opens in the background:
an error in its arguments is raised by `await`, by `async with`, or by its first call.
"""

import asyncio
import concurrent.futures
import functools
import inspect
import sys
import time
import typing
from collections.abc import Callable, Coroutine, Generator, Iterator, Sequence
from typing import Any

import rl_transport as rt
from rl_transport import (
    CodecError,
    ConfigMismatch,
    Finished,
    Full,
    Gone,
    Item,
    LeaseLost,
    Step,
    Steps,
    Timeout,
    TransportError,
    Unavailable,
    WorkerFailed,
)
from rl_transport._awaiting.calls import awaited, in_background, is_time
from rl_transport._awaiting.gates import likeness, through_gate
from rl_transport._awaiting.joining import ALONE, write_joined
from rl_transport._awaiting.loops import LoopState, state_of
from rl_transport._awaiting.threads import Submit, ThreadPool, on_a_thread_of_its_own
from rl_transport._objects.queue.slots import Slot
from rl_transport._objects.trajectories.vector_writer import VectorWriter
from rl_transport._objects.trajectories.writer import StepWriter, TrajectoryWriter
from rl_transport._objects.weights.opened import OpenVersion
from rl_transport._run.block import Block

__all__ = [
    "Batch",
    "CodecError",
    "ConfigMismatch",
    "EnvPool",
    "Finished",
    "Full",
    "Gone",
    "Item",
    "LeaseLost",
    "Queue",
    "ReplayBuffer",
    "Request",
    "Requests",
    "RolloutPublisher",
    "Run",
    "Service",
    "Step",
    "Steps",
    "Table",
    "Timeout",
    "TrainerFetcher",
    "TrajectoryBuffer",
    "TransportError",
    "Unavailable",
    "Weights",
    "WorkerFailed",
    "connect",
    "serve_env",
    "unwrap",
    "wrap",
]

# Loading a model takes seconds, so those calls must not use up the threads of the short ones.
# Nor must an environment pool's, which start and end processes.
_COMMON, _FOR_WEIGHTS, _FOR_POOLS = ThreadPool(8), ThreadPool(4), ThreadPool(4)
_GATED = ("get", "take", "reserve", "sample")
_END = object()


def unwrap(value: Any) -> Any:
    """The synchronous object behind an awaited one that is open. Anything else comes back as is."""
    return value._opened.result() if isinstance(value, _Wrapper) else value


def _apply(function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    return function(*map(unwrap, arguments), **{name: unwrap(v) for name, v in keywords.items()})


def _wrapped(result: Any) -> Any:
    for wrapper in _Wrapper.__subclasses__():
        if isinstance(result, Block if wrapper is _Block else wrapper._wraps):
            instance = object.__new__(wrapper)
            instance._opened = concurrent.futures.Future()
            instance._opened.set_result(result)
            return instance
    return result


def wrap(handle: Any) -> Any:
    """A synchronous run, handle or batch with awaited methods. Both are then the same object."""
    if (wrapped := _wrapped(handle)) is handle:
        raise TypeError(f"a {type(handle).__name__} is no run, handle or batch of rl_transport")
    return wrapped


class _Entering(Coroutine[Any, Any, Any]):
    """A coroutine whose result can also be entered directly, as in `async with connect(...)`."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._coroutine = coroutine

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._coroutine.__await__()

    async def __aenter__(self) -> Any:
        self._entered = await self._coroutine
        return await self._entered.__aenter__()

    async def __aexit__(self, *outcome: Any) -> None:
        await self._entered.__aexit__(*outcome)


class _Iteration:
    """An awaited iterator. After a cancellation it starts over, with what is unacknowledged."""

    def __init__(self, owner: "_Wrapper", start: Callable[[], Iterator[Any]], timeout: Any) -> None:
        self._owner, self._start, self._timeout = owner, start, timeout
        self._submit = owner._submit
        self._running: list[Any] = []

    def __aiter__(self) -> "_Iteration":
        return self

    async def __anext__(self) -> Any:
        if (result := await self._advance()) is _END:
            raise StopAsyncIteration
        return result

    async def _advance(self) -> Any:
        running = self._running
        await self._owner

        def advance() -> Any:
            running[:] = running or [self._start()]
            return next(running[0], _END)

        try:
            result = await awaited(
                self._submit, advance, self._timeout, lambda _: running.pop().close()
            )
        except (asyncio.CancelledError, Unavailable):
            self._running = []
            raise
        return _wrapped(result)

    async def aclose(self) -> None:
        if self._running:
            await awaited(self._submit, self._running.pop().close)

    def __del__(self) -> None:
        if self._running and not sys.is_finalizing():  # closing may talk to the server
            in_background(self._submit, self._running.pop().close)


class _ResumedIteration(_Iteration):
    """For an iterator that claims nothing. A cancelled `anext` goes on, for the next to await."""

    _advancing: "asyncio.Task[Any] | None" = None

    async def _advance(self) -> Any:
        task = self._advancing = self._advancing or asyncio.ensure_future(super()._advance())
        await asyncio.wait([task])
        self._advancing = None
        return task.result()

    async def aclose(self) -> None:
        if self._advancing is not None:
            await asyncio.gather(self._advancing, return_exceptions=True)
        await super().aclose()


def _with_time_left(keywords: dict[str, Any], started: float) -> dict[str, Any]:
    timeout, spent = keywords.get("timeout"), time.monotonic() - started
    return {**keywords, "timeout": max(0, timeout - spent)} if is_time(timeout) else keywords  # type: ignore[operator]


def _awaited(name: str, method: Any, joins: bool) -> Any:
    returns = inspect.signature(method).return_annotation

    def bound(self: "_Wrapper", arguments: Any, keywords: Any) -> Callable[[], Any]:
        return lambda: _apply(getattr(self._opened.result(), name), arguments, keywords)

    async def call(self: "_Wrapper", /, *arguments: Any, **keywords: Any) -> Any:
        if not self._opened.done():
            await self
        work, timeout = bound(self, arguments, keywords), keywords.get("timeout")
        return _wrapped(await awaited(self._submit, work, timeout))

    async def write(self: "_Wrapper", /, *arguments: Any, **keywords: Any) -> Any:
        if not self._opened.done():
            await self
        options = keywords.copy()
        timeout, confirm = options.pop("timeout", None), options.pop("confirm", True)
        if confirm is True and len(arguments) == 1 and (timeout is None or is_time(timeout)):
            started, value = time.monotonic(), unwrap(arguments[0])
            result = await write_joined(
                self._submit, self._opened.result(), value, options, timeout
            )
            if result is not ALONE:
                return result
            keywords = _with_time_left(keywords, started)
        return await call(self, *arguments, **keywords)

    async def read(self: "_Wrapper", /, *arguments: Any, **keywords: Any) -> Any:
        timeout, started = keywords.get("timeout"), time.monotonic()
        return await through_gate(
            (id(self), name, likeness(arguments, keywords)),
            timeout if timeout is None or is_time(timeout) else 0,
            lambda: call(self, *arguments, **_with_time_left(keywords, started)),
        )

    start = write if joins else read if name in _GATED else call

    def iterate(self: "_Wrapper", /, *arguments: Any, **keywords: Any) -> _Iteration:
        iteration = _ResumedIteration if name in ("scan", "tensors") else _Iteration
        return iteration(self, bound(self, arguments, keywords), keywords.get("timeout"))

    def enter(self: "_Wrapper", /, *arguments: Any, **keywords: Any) -> _Entering:
        return _Entering(start(self, *arguments, **keywords))

    # Python 3.10 calls list[int] a type, and yet issubclass refuses it.
    kind = typing.get_origin(returns) or returns
    if kind is Iterator:
        return functools.wraps(method)(iterate)
    is_block = isinstance(kind, type) and issubclass(kind, Block | StepWriter)
    return functools.wraps(method)(enter if is_block else start)


class _Wrapper:
    """The awaited form of a synchronous class. A subclass gets that class's docstring."""

    _opened: "concurrent.futures.Future[Any]"
    _wraps: Any
    _submit: Any
    _loop_state: LoopState | None = None
    """Of the loop on which a block has been entered."""

    def __init_subclass__(
        cls,
        wraps: Any = None,
        plain: Sequence[str] = (),
        submit: Submit = _COMMON.submit,
        joins: str = "",
    ) -> None:
        """Takes over the public methods of `wraps`, apart from those that never block.

        `joins` names the write whose concurrent calls go to the server together.
        """
        cls._wraps, cls.__doc__ = wraps, wraps.__doc__
        cls._submit = staticmethod(submit)
        for name, method in inspect.getmembers(wraps, inspect.isfunction):
            if not name.startswith("_") and name not in plain:
                setattr(cls, name, _awaited(name, method, name == joins))

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._opened = in_background(self._submit, lambda: _apply(self._wraps, arguments, keywords))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not (self._opened.done() or hasattr(self._wraps, name)):
            raise AttributeError(name)
        if not self._opened.done():
            raise RuntimeError(f"await this {type(self).__name__} before reading its {name}")
        return getattr(self._opened.result(), name)

    def __await__(self) -> Generator[Any, None, Any]:
        return self._open().__await__()

    async def _open(self) -> Any:
        if not self._opened.done():  # a cancel at a needless await would strand a batch
            await asyncio.wrap_future(self._opened)
        self._opened.result()
        return self

    async def __aenter__(self) -> Any:
        await self._open()
        if isinstance(held := self._opened.result(), rt.Batch | rt.Requests | Block):
            loop, cancel = asyncio.get_running_loop(), asyncio.CancelledError
            leave = functools.partial(held.__exit__, cancel, cancel(), None)
            self._loop_state = state_of(loop)
            self._loop_state.on_close(
                loop, self, functools.partial(in_background, self._submit, leave)
            )
        return self

    async def __aexit__(self, *outcome: Any) -> None:
        try:
            leave = functools.partial(self._opened.result().__exit__, *outcome)
            if outcome[0] is GeneratorExit and self._loop_state and self._loop_state.is_closed:
                return  # closing the loop has left the block, and there is no loop to wait on
            await awaited(self._submit, leave)
        finally:
            if self._loop_state is not None:
                self._loop_state.dismiss(self)

    def __repr__(self) -> str:
        is_open = self._opened.done() and not self._opened.exception()
        return f"<aio {self._opened.result()!r}>" if is_open else f"<aio {type(self).__name__}>"


class Batch(_Wrapper, Sequence[rt.Item], wraps=rt.Batch, plain=("stack", "pack", "count", "index")):
    def __getitem__(self, index: Any) -> Any:
        return self._opened.result()[index]

    def __len__(self) -> int:
        return len(self._opened.result())


class Run(_Wrapper, wraps=rt.Run):
    def __reduce__(self) -> tuple[Any, ...]:
        return wrap, (self._opened.result(),)


class RolloutPublisher(_Wrapper, wraps=rt.RolloutPublisher, joins="store"):
    pass


class TrainerFetcher(_Wrapper, wraps=rt.TrainerFetcher):
    pass


class Weights(_Wrapper, wraps=rt.Weights, submit=_FOR_WEIGHTS.submit):
    pass


class Queue(_Wrapper, wraps=rt.Queue, joins="put"):
    pass


class Table(_Wrapper, wraps=rt.Table):
    pass


class ReplayBuffer(_Wrapper, wraps=rt.ReplayBuffer, joins="add"):
    pass


class TrajectoryBuffer(_Wrapper, wraps=rt.TrajectoryBuffer):
    pass


class Service(_Wrapper, wraps=rt.Service):
    pass


class Request(_Wrapper, wraps=rt.Request):
    pass


class Requests(_Wrapper, Sequence[Request], wraps=rt.Requests, plain=("stack", "count", "index")):
    def __getitem__(self, index: Any) -> Any:
        found = self._opened.result()[index]
        return list(map(_wrapped, found)) if isinstance(index, slice) else _wrapped(found)

    def __len__(self) -> int:
        return len(self._opened.result())


class _TrajectoryWriter(_Wrapper, wraps=TrajectoryWriter):
    pass


class _VectorWriter(_Wrapper, wraps=VectorWriter):
    pass


class EnvPool(_Wrapper, wraps=rt.EnvPool, submit=_FOR_POOLS.submit):
    pass


class _OpenVersion(_Wrapper, wraps=OpenVersion, submit=_FOR_WEIGHTS.submit):
    pass


class _Block(_Wrapper, wraps=Slot, joins="put"):
    pass


def _awaited_function(
    function: Any, submit: Submit, discard: Any = lambda _: None
) -> Callable[..., Any]:
    async def call(arguments: Any, keywords: Any) -> Any:
        work = functools.partial(_apply, function, arguments, keywords)
        return _wrapped(await awaited(submit, work, None, discard))

    return functools.wraps(function)(lambda *given, **named: _Entering(call(given, named)))


connect = _awaited_function(rt.connect, _COMMON.submit, rt.Run.close)
serve_env = _awaited_function(rt.serve_env, on_a_thread_of_its_own)
