"""Sending the confirmed writes of concurrent tasks in one commit.

While one commit is under way, the next writes line up, and one call then sends them all. A write
that is not taken, say for lack of room or for a bad argument, is afterwards made as an ordinary
call. So each gets the wait or the error that is its own.
"""

import asyncio
import contextlib
import copy
import dataclasses
import functools
import math
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, Protocol

from rl_transport._awaiting.calls import (
    GIVING_BACK_SECONDS,
    OVERDUE_SECONDS,
    AwaitedCall,
    not_begun,
)
from rl_transport._awaiting.loops import LoopState, state_of
from rl_transport._awaiting.threads import Submit
from rl_transport._base.errors import Closed, TransportError, Unavailable
from rl_transport._base.fork import PerProcess
from rl_transport._payload.entry import Entry
from rl_transport._payload.writer import Writer
from rl_transport._values.codec import gpu

ALONE = object()
"""The outcome of a write that has certainly not been stored."""
_MOST_WRITES = 256
_SAME_DEADLINE_SECONDS = 0.25


class Joinable(Protocol):
    """A handle whose write of one value has these two halves."""

    _writer: Writer
    _entry_to_join: Callable[..., Entry | None]

    def _result_of_joined(self, entry: Any) -> Any: ...


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class _Write:
    """One task's value on its way to a joint commit, and its outcome."""

    handle: Joinable
    value: Any
    options: dict[str, Any]
    deadline: float
    loop_state: LoopState
    ended: "asyncio.Future[None]"
    has_ended: bool = False
    result: Any = ALONE
    error: BaseException | None = None


class _Lines:
    """The writes that wait for a commit, with one line for all that can be sent together."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.waiting: dict[Hashable, dict[_Write, None]] = {}
        """A line exists for as long as a call is sending it."""

    def withdraw(self, key: Hashable, write: _Write) -> bool:
        with self.lock:
            return self.waiting.get(key, {}).pop(write, True) is None


_lines = PerProcess(_Lines)


async def write_joined(
    submit: Submit, handle: Joinable, value: Any, options: dict[str, Any], timeout: float | None
) -> Any:
    """The write's result, or `ALONE`."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    loop, timer, cuda = asyncio.get_running_loop(), None, gpu.started_cuda()
    write = _Write(handle, value, options, deadline, state_of(loop), loop.create_future())
    # GPU tensors must be copied on their own caller's stream.
    key = handle._writer, timeout, cuda and cuda.current_stream()
    with _lines.here.lock:
        is_first = key not in _lines.here.waiting
        _lines.here.waiting.setdefault(key, {})[write] = None
    if is_first:
        _send_soon(submit, key)
    if timeout is not None:
        timer = loop.call_later(timeout + OVERDUE_SECONDS, _expire, key, write)
    try:
        await write.ended
    except asyncio.CancelledError:
        with _lines.here.lock:
            is_being_sent = not (_lines.here.withdraw(key, write) or write.has_ended)
            write.ended = loop.create_future()
        if is_being_sent:  # its value is still being read
            await asyncio.wait([write.ended], timeout=GIVING_BACK_SECONDS)
        raise
    finally:
        if timer is not None:
            timer.cancel()
    if write.error is not None:
        raise write.error
    return write.result


def _expire(key: Hashable, write: _Write) -> None:
    if not write.ended.done() and _lines.here.withdraw(key, write):
        write.ended.set_exception(not_begun())


def _send_soon(submit: Submit, key: Hashable) -> None:
    submit(AwaitedCall(functools.partial(_send_some, submit, key), lambda call: None))


def _send_some(submit: Submit, key: Hashable) -> None:
    writes: list[_Write] = []
    with _lines.here.lock:
        for write in (line := _lines.here.waiting[key]):
            is_later = writes and write.deadline > writes[0].deadline + _SAME_DEADLINE_SECONDS
            if is_later or len(writes) == _MOST_WRITES:
                break
            writes.append(write)
        for write in writes:
            del line[write]
    try:
        _send(writes)
    finally:
        with _lines.here.lock:
            for write in writes:
                write.has_ended = True
                write.loop_state.tell(write.ended)
            if not (has_more := bool(line)):
                del _lines.here.waiting[key]
        if has_more:
            _send_soon(submit, key)


def _send(writes: list[_Write]) -> None:
    entries: dict[_Write, Entry] = {}
    for write in writes:
        with contextlib.suppress(Exception):  # the ordinary call will raise it again
            if (entry := write.handle._entry_to_join(write.value, **write.options)) is not None:
                entries[write] = entry
    if not entries:
        return
    failure = None
    try:
        left = max(0, writes[0].deadline - time.monotonic())
        writes[0].handle._writer.write_what_fits(
            list(entries.values()), None if left == math.inf else left
        )
    except BaseException as error:
        if isinstance(error, Unavailable) or not isinstance(error, TransportError | Closed):
            failure = error  # anything else is a refusal
    for write, entry in entries.items():
        if entry.confirmed:
            write.result = write.handle._result_of_joined(entry)
        elif failure is not None:  # it may have been stored, so it must not be made again
            write.error = copy.copy(failure)
            if isinstance(write.error, TransportError):
                write.error.unconfirmed = [entry.number]
