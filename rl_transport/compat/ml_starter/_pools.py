"""The pools, which work with any kind of worker."""

import abc
import contextlib
import itertools
import math
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, Generic, cast

from rl_transport._base.arguments import seconds
from rl_transport._base.interrupts import ignoring
from rl_transport._run.waiting import Signal, sleep_on
from rl_transport.compat.ml_starter._workers import (
    Action,
    BaseEnvironmentWorker,
    State,
    SyncEnvironmentWorker,
    Terminated,
    Verbatim,
    number_workers,
    says,
)

_JOINING_SECONDS = 5.0

_Workers = Sequence[BaseEnvironmentWorker[State, Action]]


def clear_queue(q: Any) -> None:
    with contextlib.suppress(queue.Empty):
        while True:
            q.get_nowait()


class WorkerPool(abc.ABC, Generic[State, Action]):
    """Several workers behind one interface. Subclasses decide the order of their states."""

    def __init__(self, workers: _Workers[State, Action]) -> None:
        if not workers:
            raise ValueError("a pool needs at least one worker")
        self.workers = workers
        number_workers(workers)

    @classmethod
    def from_workers(cls, workers: _Workers[State, Action]) -> "WorkerPool[State, Action]":
        return cls(workers)

    def __len__(self) -> int:
        return len(self.workers)

    @abc.abstractmethod
    def reset(self) -> None: ...

    @abc.abstractmethod
    def send_action(self, action: Action | Verbatim | str, worker_id: int) -> None: ...

    @abc.abstractmethod
    def get_state(self, timeout: float | None = None) -> tuple[State | Terminated, int] | None: ...

    def cleanup(self) -> None:
        with contextlib.ExitStack() as all_of_them:
            for worker in self.workers:
                all_of_them.callback(worker.cleanup)


class SyncWorkerPool(WorkerPool[State, Action]):
    """Gives the workers' states strictly in turn."""

    def __init__(self, workers: _Workers[State, Action]) -> None:
        super().__init__(workers)
        self._turns = itertools.cycle(range(len(workers)))

    def reset(self) -> None:
        for worker in self.workers:
            worker.send_action("reset")

    def send_action(self, action: Action | Verbatim | str, worker_id: int) -> None:
        self.workers[worker_id].send_action(action)

    def get_state(self, timeout: float | None = None) -> tuple[State | Terminated, int]:
        turn = next(self._turns)
        return self.workers[turn].get_state(), turn


class AsyncWorkerPool(WorkerPool[State, Action]):
    """Gives states in order of completion. `daemon` has no effect."""

    def __init__(self, workers: _Workers[State, Action], daemon: bool = True) -> None:
        super().__init__(workers)
        # Each reset brings a new queue, so replies to earlier actions go where nobody looks.
        self._replies: deque[Any] = deque()
        self._news = Signal()
        self._orders: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in workers]
        self._relays = [
            threading.Thread(target=_relay, args=(worker, place, orders, self._news), daemon=True)
            for place, (worker, orders) in enumerate(zip(workers, self._orders, strict=True))
        ]
        for relay in self._relays:
            relay.start()
        self._dismiss = weakref.finalize(self, _dismiss, self._orders)

    def reset(self) -> None:
        self._discard_replies()
        for place, orders in enumerate(self._orders):
            clear_queue(orders)
            self.send_action("reset", place)

    def send_action(self, action: Action | Verbatim | str, worker_id: int) -> None:
        self._require_open()
        self._orders[worker_id].put((action, self._replies))

    def get_state(self, timeout: float | None = None) -> tuple[State | Terminated, int] | None:
        deadline = math.inf if timeout is None else time.monotonic() + seconds("timeout", timeout)
        while True:
            seen = self._news.rings
            self._require_open()  # another thread may clean the pool up meanwhile
            with ignoring(IndexError):
                reply = self._replies.popleft()
                break
            if time.monotonic() >= deadline:
                return None
            sleep_on(self._news, seen, deadline)
        if isinstance(reply, BaseException):
            raise reply
        return cast(tuple[State, int], reply)

    def cleanup(self) -> None:
        self._dismiss()
        self._discard_replies()
        super().cleanup()
        limit = time.monotonic() + _JOINING_SECONDS
        for relay in self._relays:
            relay.join(max(0.0, limit - time.monotonic()))

    def _discard_replies(self) -> None:
        self._replies = deque()
        self._news.ring()

    def _require_open(self) -> None:
        if not self._dismiss.alive:
            raise ValueError("this pool has been cleaned up")


def _relay(worker: Any, place: int, orders: "queue.SimpleQueue[Any]", news: Signal) -> None:
    for action, replies in iter(orders.get, None):
        try:
            if says(action, "close"):
                worker.cleanup()
            else:
                worker.send_action(action)
                replies.append((worker.get_state(), place))
        except BaseException as error:  # get_state raises it
            replies.append(error)
        news.ring()


def _dismiss(queues: "list[queue.SimpleQueue[Any]]") -> None:
    for orders in queues:
        clear_queue(orders)
        orders.put(None)


def get_worker_pool(
    workers: _Workers[State, Action], force_sync: bool = False
) -> WorkerPool[State, Action]:
    alone = len(workers) == 1 and isinstance(workers[0], SyncEnvironmentWorker)
    return SyncWorkerPool(workers) if force_sync or alone else AsyncWorkerPool(workers)
