"""Handing calls from an event loop to threads and their results back, without holding the loop up.

A loop runs all the tasks that are ready before it looks at its timers and sockets. So when a
thousand tasks call at once, or a thousand calls end at once, they are passed on a few at a time.
"""

import asyncio
import contextvars
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from rl_transport._base.fork import PerProcess

_AT_ONCE = 32
_WATCH_SECONDS = 60.0


class _Token:
    """Only a loop's timer refers to it, so it is collected when the loop drops its timers."""


class LoopState:
    """The calls that one loop has yet to start or to hear the end of, and what its closing undoes.

    It must not refer to its loop, which it would keep alive.
    """

    def __init__(self) -> None:
        self._to_start: deque[Callable[[], object]] = deque()
        self._started = 0
        """In this turn of the loop."""
        self._ended: deque[asyncio.Future[Any]] = deque()
        self._is_announced = False
        self._on_close: dict[object, Callable[[], object]] = {}
        self._watch: Any = None
        self.is_closed = False

    def on_close(
        self, loop: asyncio.AbstractEventLoop, key: object, action: Callable[[], object]
    ) -> None:
        """On the loop: have something done if it is closed before `dismiss(key)`.

        A loop can be closed with tasks that are still waiting, and those never run again.
        """
        self._on_close[key] = action
        if self._watch is None:
            self._watch_for_close(loop)

    def dismiss(self, key: object) -> bool:
        """Returns whether the action was still to come."""
        return self._on_close.pop(key, None) is not None

    def _watch_for_close(self, loop: asyncio.AbstractEventLoop, _: _Token | None = None) -> None:
        """asyncio tells nobody that a loop is closed, but closing drops its timers at once."""
        if self._watch is not None:
            self._watch.detach()
            self._watch = None
        if self._on_close:
            token, context = _Token(), contextvars.Context()  # a task's would stay alive
            self._watch = weakref.finalize(token, self._note_close, os.getpid())
            self._watch.atexit = False
            loop.call_later(_WATCH_SECONDS, self._watch_for_close, loop, token, context=context)

    def _note_close(self, pid: int) -> None:
        self.is_closed = True
        self._ended.clear()
        self._to_start.clear()
        # A forked child may free the loop of another thread before any `_after_fork` has run.
        while self._on_close and pid == os.getpid() and not sys.is_finalizing():
            self._on_close.popitem()[1]()

    def start(self, loop: asyncio.AbstractEventLoop, action: Callable[[], object]) -> None:
        """On the loop: do something now or, if much else is being started, soon."""
        if not self._started:
            loop.call_soon(self._start_more, loop)
        self._started += 1
        if self._started > _AT_ONCE:
            self._to_start.append(action)
        else:
            action()

    def _start_more(self, loop: asyncio.AbstractEventLoop) -> None:
        actions = [self._to_start.popleft() for _ in range(min(_AT_ONCE, len(self._to_start)))]
        self._started = _AT_ONCE if self._to_start else 0
        if self._to_start:
            loop.call_soon(self._start_more, loop)
        for action in actions:
            action()

    def tell(self, ended: "asyncio.Future[Any]") -> None:
        """From any thread: complete a future, with one wake-up of the loop for many."""
        self._ended.append(ended)
        if not self._is_announced:
            self._is_announced, loop = True, ended.get_loop()
            try:
                loop.call_soon_threadsafe(self._deliver, loop)
            except RuntimeError:  # the loop is closed
                self._ended.clear()
                self._is_announced = False

    def _deliver(self, loop: asyncio.AbstractEventLoop) -> None:
        for _ in range(min(_AT_ONCE, len(self._ended))):
            if not (ended := self._ended.popleft()).done():
                ended.set_result(None)
        self._is_announced = False
        if self._ended:
            self._is_announced = True
            loop.call_soon(self._deliver, loop)


_states: PerProcess[weakref.WeakKeyDictionary[Any, LoopState]] = PerProcess(
    weakref.WeakKeyDictionary
)


def state_of(loop: asyncio.AbstractEventLoop) -> LoopState:
    return _states.here.get(loop) or _states.here.setdefault(loop, LoopState())
