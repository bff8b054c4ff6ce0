"""Sending the confirmed writes of concurrent asyncio tasks in one commit.

While one task's commit is under way, the next tasks line up. Whichever of them runs first then
commits the entries of all. An entry that is not taken, say for lack of room, goes back to its own
call, which tries again alone. So each call gets the wait or the error that is its own.
"""

import copy
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from rl_transport._errors import Closed, TransportError, Unavailable
from rl_transport._payload.entry import Entry
from rl_transport._run.waiting import Cancellation, Cancelled, Signal, Wait


@dataclass(slots=True, eq=False)
class _Ticket:
    entry: Entry
    signal: Signal
    is_done: bool = False
    error: BaseException | None = None


@dataclass(slots=True)
class _Line:
    tickets: dict[_Ticket, None] = field(default_factory=dict)
    is_sending: bool = False


class Joining:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        # One line for each timeout, so that no call is failed by another's shorter one.
        self._lines: dict[float, _Line] = {}

    def write(
        self,
        entry: Entry,
        wait: Wait,
        call: Cancellation,
        try_once: Callable[[list[Entry], Wait], object],
    ) -> None:
        """Afterwards the entry is confirmed, or else it is certain not to have been stored."""
        ticket, timeout = _Ticket(entry, Signal()), round(wait.deadline - wait.started, 3)
        with self._lock:
            line = self._lines.get(timeout) or self._lines.setdefault(timeout, _Line())
            line.tickets[ticket] = None
        while True:
            seen, batch = ticket.signal.rings, None
            with self._lock:
                if ticket.is_done:
                    break
                is_waiting = ticket in line.tickets
                if is_waiting and not line.is_sending:
                    batch, line.tickets, line.is_sending = list(line.tickets), {}, True
                elif is_waiting and (call.requested or time.monotonic() >= wait.deadline):
                    del line.tickets[ticket]
                    if call.requested:
                        raise Cancelled
                    return
            if batch is None:
                call.wait(ticket.signal, seen, wait.deadline if is_waiting else math.inf, None)
            else:
                self._send(batch, timeout, wait, try_once)
        if ticket.error is not None and not entry.confirmed:
            raise copy.copy(ticket.error) from ticket.error.__cause__

    def _send(
        self,
        batch: list[_Ticket],
        timeout: float,
        wait: Wait,
        try_once: Callable[[list[Entry], Wait], object],
    ) -> None:
        error: BaseException | None = None
        try:
            try_once([ticket.entry for ticket in batch], wait)
        except BaseException as failure:
            is_refusal = isinstance(failure, TransportError | Closed)
            error = None if is_refusal and not isinstance(failure, Unavailable) else failure
        with self._lock:
            line = self._lines[timeout]
            line.is_sending, following = False, next(iter(line.tickets), None)
            if following is None:
                del self._lines[timeout]
            for ticket in batch:
                ticket.is_done, ticket.error = True, error
        for ticket in batch if following is None else (following, *batch):
            ticket.signal.ring()
