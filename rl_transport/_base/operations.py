"""An operation is one call of the public API. It knows its deadline and how to clean up after it.

An exception can end an operation at any point: the server goes away, or a signal handler raises.
No `try` can cover every such point. Code therefore says *before* each risky step how to undo or
complete it, and `operation` runs those steps if an exception comes out of the call. Each step must
be harmless if the risky step has not begun, or if it is run twice.
"""

import functools
import inspect
import math
import os
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any, Protocol, TypeAlias, TypeVar, cast

from rl_transport._base.errors import TransportError
from rl_transport._base.interrupts import is_interrupt

Step: TypeAlias = Callable[[], object]
_FunctionT = TypeVar("_FunctionT", bound=Callable[..., Any])


class Cleaner(Protocol):
    """Runs the steps that need the server. They must wait while it is away."""

    def take_over(self, failed: "Operation") -> None: ...


class Operation:
    __slots__ = ("cleaner", "deadline", "has_failed", "includes_next", "local_steps", "steps")

    def __init__(self, outer: "Operation | None" = None) -> None:
        self.deadline: float = math.inf if outer is None else outer.deadline
        self.has_failed: bool = outer is not None and outer.has_failed
        """Whether all that it does now is to clean up."""
        self.includes_next = False
        self.local_steps: dict[object, Step] = {}
        self.steps: dict[object, Step] = {}
        self.cleaner: Cleaner | None = None


class _Current(threading.local):
    operation: Operation | None = None


current = _Current()
# An environment pool forks in the middle of an operation, which is not the child's to finish.
os.register_at_fork(after_in_child=functools.partial(setattr, current, "operation", None))


def deadline() -> float:
    """When the caller's timeout runs out."""
    return math.inf if current.operation is None else current.operation.deadline


def is_cleaning_up() -> bool:
    return current.operation is not None and current.operation.has_failed


def on_interrupt(key: object, step: Step) -> None:
    """Repair this process's own state if the operation ends with an error that is not ours.

    Such steps run at once, the latest first. A step replaces an earlier one with the same key.
    """
    if (this := current.operation) is not None:
        this.local_steps[key] = step


def dismiss(key: object) -> None:
    """Take back a step that was given to `on_interrupt`."""
    if (this := current.operation) is not None:
        this.local_steps.pop(key, None)


def include_next() -> None:
    """Make the next operation part of the present one, which is to pass its result on.

    Otherwise an interrupt between the ends of the two would drop that result without cleaning up.
    """
    if (this := current.operation) is not None:
        this.includes_next = True


def operation(function: _FunctionT) -> _FunctionT:
    """Make each call of a function an operation. For a generator, each item is one."""
    if inspect.isgeneratorfunction(function):
        return cast(_FunctionT, _item_by_item(function))

    @functools.wraps(function)
    def run(*arguments: Any, **keywords: Any) -> Any:
        outer = current.operation
        if outer is not None and outer.includes_next:
            outer.includes_next = False
            return function(*arguments, **keywords)
        this = Operation(outer)
        try:
            current.operation = this
            return function(*arguments, **keywords)
        except BaseException as error:
            _clean_up(this, error)
            raise
        finally:
            current.operation = outer

    return cast(_FunctionT, run)


def _clean_up(failed: Operation, error: BaseException) -> None:
    try:
        if not isinstance(error, TransportError) or is_interrupt(error):
            for step in reversed(list(failed.local_steps.values())):
                step()
    finally:
        failed.local_steps.clear()
        if failed.cleaner is not None and failed.steps:
            failed.cleaner.take_over(failed)


_END = object()
_advance = operation(next)


def _item_by_item(function: Callable[..., Generator[Any, None, None]]) -> Callable[..., Any]:
    @functools.wraps(function)
    def iterate(*arguments: Any, **keywords: Any) -> Iterator[Any]:
        with closing(function(*arguments, **keywords)) as items:
            # `iter` is written in C, so no interrupt can fall between an item and its delivery.
            yield from iter(functools.partial(_advance, items, _END), _END)

    return iterate
