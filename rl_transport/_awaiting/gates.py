"""Letting only a few of many equal reads begin at a time.

The others would only wait too. Waiting on the loop takes fewer objects than a parked call, which
keeps the garbage collector's pauses short.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from typing import Any

_AT_ONCE = 16
_LONGEST_SECONDS = 5.0
"""Calls that look equal may differ in what their functions return, so each begins by then."""


class _Gate:
    """Counts the equal reads of one loop that have begun, and queues the others."""

    def __init__(self) -> None:
        self.inside = 0
        self.waiting: deque[asyncio.Future[None]] = deque()

    def let_in(self, turn: "asyncio.Future[None]") -> None:
        if not turn.done():
            self.inside += 1
            turn.set_result(None)


# A key includes its loop, so each gate is used by one thread only.
_gates: dict[Hashable, _Gate] = {}


def likeness(arguments: Any, keywords: dict[str, Any]) -> Hashable:
    """Equal for calls that ask for the same thing."""
    named = [(name, keywords[name]) for name in keywords if name != "timeout"]
    return repr(
        [(name, getattr(each, "__code__", each)) for name, each in (*enumerate(arguments), *named)]
    )


async def through_gate(
    key: Hashable, timeout: float | None, call: Callable[[], Awaitable[Any]]
) -> Any:
    loop = asyncio.get_running_loop()
    gate = _gates.get((loop, key)) or _gates.setdefault((loop, key), _Gate())
    turn, timer = loop.create_future(), None
    try:
        if gate.inside < _AT_ONCE or timeout == 0:
            gate.let_in(turn)
        else:
            gate.waiting.append(turn)
            timer = loop.call_later(
                min(timeout or _LONGEST_SECONDS, _LONGEST_SECONDS), gate.let_in, turn
            )
            await turn
        return await call()
    finally:
        if timer is not None:
            timer.cancel()
        gate.inside -= turn.done() and not turn.cancelled()
        while gate.waiting and (gate.inside < _AT_ONCE or gate.waiting[0].done()):
            gate.let_in(gate.waiting.popleft())
        if not gate.inside:
            _gates.pop((loop, key), None)
