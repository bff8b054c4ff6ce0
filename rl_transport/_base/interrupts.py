"""Building blocks for code that a signal handler may interrupt, as Ctrl-C does.

Python runs signal handlers on the main thread, and only at certain points: when a Python function
starts, when a call returns, and when a loop goes round. Code written in C is never cut in half. So
`with` on a plain lock is safe, and so is `queue.SimpleQueue`. `threading.Event`, `Condition`,
`Thread.start` and `weakref.finalize` are not, because they are written in Python.

This module has all the tricks that this calls for:

- Telling a handler's exception from the error of a library: `unless_interrupt`.
- Actions that no handler can cut short, as they run no Python code. Iterators are written in C,
  so `map(call, actions)` is such a sequence of calls, and taking its elements runs them. `Wakeup`,
  `when_collected` and `WithTarget` are built in this way.
- Work on another thread, which no handler reaches: `start_thread` and `undisturbed`.

Never give `SimpleQueue.get` a timeout. Before Python 3.13 it waits for ever if that time runs out
while a signal handler runs, or while the thread is suspended. Sleep on a `Wakeup` instead.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import functools
import inspect
import itertools
import operator
import signal
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, TypeVar

T = TypeVar("T")
E = TypeVar("E", bound=BaseException)

_call = operator.methodcaller("__call__")
_MOST_CAUSES = 10
_SIGNALS = signal.valid_signals()
_watches: dict[object, Any] = {}


def unless_interrupt(*kinds: type[E]) -> tuple[type[E], ...]:
    """For an `except` clause: these types, except when a signal handler has raised the error.

    A handler may raise any type, such as a TimeoutError that looks like a socket's, and that must
    reach the caller as it is. So where we catch the error of a socket, a library or a user's
    function, we write `except unless_interrupt(OSError)`. Python evaluates that only once an
    exception has come, so it costs nothing otherwise.
    """
    error = sys.exc_info()[1]
    if not isinstance(error, kinds) or is_interrupt(error):
        return ()
    cause: BaseException | None = error
    for _ in range(_MOST_CAUSES):  # torch wraps whatever is raised while it starts CUDA
        if (cause := cause and cause.__cause__) is not None and is_interrupt(cause):
            raise cause
    return kinds


class ignoring(contextlib.suppress):
    """Like `contextlib.suppress`, but lets an interrupt of the same type through."""

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        return super().__exit__(kind, error, traceback) and not is_interrupt(error)


def pop_first(shared: deque[T]) -> T | None:
    """From a deque that other threads may empty at any moment."""
    try:
        return shared.popleft()
    except unless_interrupt(IndexError):
        return None


def pop_last(shared: deque[T] | list[T]) -> T | None:
    try:
        return shared.pop()
    except unless_interrupt(IndexError):
        return None


def is_interrupt(error: BaseException) -> bool:
    """Whether an exception came from outside the code that it interrupted.

    Python does not mark a handler's exception, and a library must not replace its host's handlers
    to do so. All that is left is the traceback, in which the handler has a frame of its own. This
    is the only place that looks at frames.
    """
    if not isinstance(error, Exception):
        return True
    if threading.current_thread() is not threading.main_thread():
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(itertools.starmap(_is_handler, itertools.pairwise(frames)))


def _is_handler(caller: FrameType, callee: FrameType) -> bool:
    """Python passes a handler the frame that was running, and no ordinary call does that.

    A handler can get rid of that argument, and it can uninstall itself. So a function also counts
    as one if it is installed now, or if it takes two arguments, besides `self`, and has deleted the
    last.
    """
    code, variables = callee.f_code, callee.f_locals
    for value in variables.values():
        if any(each is caller for each in (value if type(value) is tuple else (value,))):
            return True
    if code.co_flags & inspect.CO_GENERATOR:  # one that has ended has no variables left
        return False
    if code.co_argcount in (2, 3) and code.co_varnames[code.co_argcount - 1] not in variables:
        return True
    # `signal.getsignal` would itself swallow a handler's ValueError.
    return any(_code_of(_signal.getsignal(number)) is code for number in _SIGNALS)


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not inspect.isroutine(handler):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def start_thread(job: str, target: Callable[[], object]) -> threading.Thread:
    """Start a daemon thread. It may not be running yet when this returns."""
    thread = threading.Thread(target=target, name=f"rl_transport-{job}", daemon=True)
    _thread.start_new_thread(thread.start, ())
    return thread


class Wakeup:
    """One thread calls `sleep`, and any other may call `wake` to end that sleep early.

    If nobody is asleep, `wake` makes the next sleep return at once.
    """

    def __init__(self) -> None:
        self._lock = lock = threading.Lock()
        lock.acquire()
        # `wake` does `if lock.locked(): lock.release()`. It is built from iterators so that it runs
        # wholly in C, where no signal handler can interrupt it and `when_collected` can call it.
        # It creates no object, because that could start the garbage collector and let another
        # thread release the lock between the test and the release.
        steps = {True: iter(lock.release, True), False: itertools.repeat(None)}
        chosen = map(steps.__getitem__, iter(lock.locked, None))
        self.wake: Callable[[], object] = map(next, chosen).__next__

    def sleep(self, timeout: float) -> bool:
        """Returns whether it was woken."""
        return self._lock.acquire(timeout=max(0, timeout))


def undisturbed(action: Callable[[], T], timeout: float) -> T:
    """The result of `action`, run on a thread that no signal reaches. Raises TimeoutError."""
    outcome: list[tuple[Any, Exception | None]] = []
    ended = Wakeup()

    def run() -> None:
        try:
            outcome.append((action(), None))
        except Exception as error:
            outcome.append((None, error))
        ended.wake()

    try:
        _thread.start_new_thread(run, ())
    except RuntimeError:  # Python 3.12 starts no threads while it exits
        run()
    if not ended.sleep(timeout):
        raise TimeoutError("timed out")
    result, error = outcome.pop()
    if error is not None:
        raise error
    return result  # type: ignore[no-any-return]


def when_collected(owner: object, *actions: Callable[[], object]) -> object:
    """Call `actions` when `owner` is collected. Returns a key for `forget_watch`.

    Each action must be a `functools.partial` of a built-in function. A Python function could be
    interrupted, and Python would then drop both the action and the user's Ctrl-C.
    """
    key = object()
    calls = map(_call, (*actions, functools.partial(_watches.pop, key, None)))
    # The callback receives the dead reference, which `next` takes as its unused default.
    _watches[key] = weakref.ref(owner, functools.partial(next, map(list, [calls])))
    return key


def forget_watch(key: object) -> None:
    _watches.pop(key, None)


class _BuiltInMethod(property):
    """A property that can also be called on the class, as `ExitStack` calls `__enter__`."""

    def __call__(self, instance: Any) -> Any:
        return self.__get__(instance)()


class WithTarget:
    """An object of which it is known, even once it is collected, whether a `with` began on it.

    An interrupt just as `__enter__` or `__exit__` starts would skip the block's ending. So entering
    runs no Python code, and only uses up one element of an iterator. Whoever made the object can
    then end it when it is collected.
    """

    def watch_entry(self) -> Callable[[], bool]:
        """Call this once, before use. The result says whether the object has been entered."""
        selves = itertools.repeat(weakref.ref(self), sys.maxsize)
        self._enter = map(_call, selves).__next__
        return lambda: operator.length_hint(selves) < sys.maxsize

    if TYPE_CHECKING:

        def __enter__(self: T) -> T: ...

    else:
        __enter__ = _BuiltInMethod(operator.attrgetter("_enter"))
