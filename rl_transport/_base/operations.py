"""An operation is one call of the public API. It carries that call's deadline and its undo steps.

Code at any depth finds the operation of its thread here, so neither is passed by hand.

An exception can end an operation at any point: the server goes away, or a signal handler raises.
No `try` can cover every such point. So code says *before* each risky step how to undo or complete
it, with `on_failure`, and those undo steps run if an exception comes out of the call. Each must be
harmless if the risky step has not begun, if the call was about to return, or if it is run twice.
"""

import functools
import inspect
import math
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any, Protocol, TypeAlias, TypeVar, cast

from rl_transport._base.arguments import seconds
from rl_transport._base.fork import reset_in_children
from rl_transport._base.interrupts import is_interrupt

Step: TypeAlias = Callable[[], object]
_Errors: TypeAlias = type[Exception] | tuple[()]
_FunctionT = TypeVar("_FunctionT", bound=Callable[..., Any])


class Upkeep(Protocol):
    """Runs the undo steps that need a server, and keeps them for as long as that is away."""

    def take_over(self, failed: "Operation") -> None: ...


class Operation:
    """The state of one call. A call within another starts with the time limits of that one."""

    __slots__ = (
        *("deadline", "is_undoing", "local_steps", "passes_result_on"),
        *("server_steps", "started", "upkeep", "wait_deadline"),
    )

    def __init__(self, outer: "Operation | None" = None) -> None:
        self.started = time.monotonic()
        self.deadline = math.inf
        """When it stops trying to reach the server."""
        self.wait_deadline = math.inf
        """When it stops waiting for others. It differs only inside `waits_until`."""
        self.is_undoing = self.passes_result_on = False
        self.local_steps: dict[object, tuple[Step, _Errors]] = {}
        self.server_steps: dict[object, Step] = {}
        self.upkeep: Upkeep | None = None
        if outer is not None:
            self.deadline, self.wait_deadline = outer.deadline, outer.wait_deadline
            self.is_undoing = outer.is_undoing
            if self.deadline < math.inf:
                self.started = outer.started

    def undo(self, error: BaseException | None = None) -> None:
        """Run the undo steps, newest first. Those that need no server go before the others."""
        try:
            for step, unless in reversed(list(self.local_steps.values())):
                if not isinstance(error, unless) or is_interrupt(error):
                    step()
        finally:
            self.local_steps.clear()
            if self.upkeep is not None and self.server_steps:
                self.upkeep.take_over(self)

    def adopt_steps(self, inner: "Operation") -> None:
        self.local_steps |= inner.local_steps
        self.server_steps |= inner.server_steps
        self.upkeep = inner.upkeep or self.upkeep


class _Current(threading.local):
    """Each thread's innermost operation."""

    operation: Operation | None = None

    def _after_fork(self) -> None:
        """A pool forks in the middle of an operation, which is not the child's to finish."""
        self.operation = None


current = _Current()
reset_in_children(current)


def operation(function: _FunctionT) -> _FunctionT:
    """Make each call of a function an operation. For a generator, each item is one."""
    if inspect.isgeneratorfunction(function):
        return cast(_FunctionT, _item_by_item(function))

    @functools.wraps(function)
    def run(*arguments: Any, **keywords: Any) -> Any:
        outer = current.operation
        this = Operation(outer)
        try:
            current.operation = this
            result = function(*arguments, **keywords)
            if outer is not None and outer.passes_result_on:
                outer.adopt_steps(this)
            return result
        except BaseException as error:
            this.undo(error)
            raise
        finally:
            current.operation = outer

    return cast(_FunctionT, run)


_END = object()
_advance = operation(next)


def _item_by_item(function: Callable[..., Generator[Any, None, None]]) -> Callable[..., Any]:
    @functools.wraps(function)
    def iterate(*arguments: Any, **keywords: Any) -> Iterator[Any]:
        with closing(function(*arguments, **keywords)) as items:
            # `iter` is written in C, so no interrupt can fall between an item and its delivery.
            yield from iter(functools.partial(_advance, items, _END), _END)

    return iterate


def this_operation() -> Operation:
    assert current.operation is not None, "this function may only be called inside an operation"
    return current.operation


def on_failure(
    key: object, step: Step, upkeep: Upkeep | None = None, *, unless: _Errors = ()
) -> None:
    """Run `step` if the operation ends with an exception. It replaces a step with the same key.

    A step that talks to the server names the run's `upkeep`, which tries it again while the server
    is away. Any other may name errors for which it is not to run, `unless` a signal handler has
    raised them: those that the call raises on purpose, with this process's state in order.
    """
    if (this := current.operation) is None:
        return
    if upkeep is None:
        this.local_steps[key] = step, unless
    else:
        this.upkeep = upkeep
        this.server_steps.pop(key, None)
        this.server_steps[key] = step


def dismiss(key: object) -> None:
    """Take an undo step back."""
    if (this := current.operation) is not None:
        this.local_steps.pop(key, None)
        this.server_steps.pop(key, None)


def pass_result_on() -> Operation:
    """Keep the undo steps of the operations that this one calls, even once those have returned.

    This is for an operation that hands their result to its own caller. If it fails before it has,
    nobody has that result, so the work must be undone all the same.
    """
    this = this_operation()
    this.passes_result_on = True
    return this


def is_undoing() -> bool:
    return current.operation is not None and current.operation.is_undoing


def limit_time(timeout: float | None) -> None:
    """Apply the caller's `timeout` to all that the operation does from here on."""
    if timeout is not None:
        this = this_operation()
        if not (type(timeout) in (int, float) and 0 <= timeout < 1e9):  # which is quicker to see
            timeout = seconds("timeout", timeout)
        ends = time.monotonic() + timeout
        if ends < this.deadline:
            this.deadline = ends
        if ends < this.wait_deadline:
            this.wait_deadline = ends


def deadline() -> float:
    """When the caller's timeout runs out, on the monotonic clock."""
    return math.inf if current.operation is None else current.operation.deadline


def elapsed() -> float:
    return time.monotonic() - this_operation().started


def in_time_of_this_call(function: _FunctionT) -> _FunctionT:
    """For other threads that help with this operation. Each call is one with the same limits."""
    limits = current.operation or Operation()

    @operation
    def run(*arguments: Any) -> Any:
        this = this_operation()
        this.started, this.deadline = limits.started, limits.deadline
        this.wait_deadline = limits.wait_deadline
        return function(*arguments)

    return cast(_FunctionT, run)


class _Limit:
    """Changes one of the operation's deadlines for a block.

    An interrupt may skip the block's end. That does no harm, since it ends the operation too.
    """

    def __init__(self, field: str, until: float) -> None:
        self._operation, self._field, self._until = current.operation or Operation(), field, until

    def __enter__(self) -> None:
        self._before = getattr(self._operation, self._field)
        setattr(self._operation, self._field, self._until)

    def __exit__(self, *outcome: object) -> None:
        setattr(self._operation, self._field, self._before)


def server_calls_until(until: float) -> _Limit:
    """In this block, give up on the server at that time, if the caller's timeout is later."""
    return _Limit("deadline", min(until, deadline()))


def waits_until(until: float) -> _Limit:
    """In this block, wait for others until that time, whatever the caller's timeout."""
    return _Limit("wait_deadline", until)
