"""The workers, and their pools, which work with any kind of worker.

An asynchronous worker is an `EnvPool` of one, so it also works outside a pool.
"""

import abc
import contextlib
import copy
import dataclasses
import functools
import itertools
import logging
import math
import queue
import threading
import time
import uuid
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, Generic, Literal, TypeVar, cast

import numpy as np

import rl_transport as rt
from rl_transport._base.arguments import seconds
from rl_transport._base.interrupts import pop_first
from rl_transport._run.waiting import Signal, sleep_on
from rl_transport.compat._site import Installation

State = TypeVar("State")
Action = TypeVar("Action")
Mode = Literal["thread", "process"]

_JOINING_SECONDS = 5.0

_log = logging.getLogger(__name__)
installation = Installation()


class Terminated(str):
    """Equal to "terminated". `state` is the last state, or None if the worker has died."""

    state: Any = None

    @classmethod
    def at(cls, state: Any) -> "Terminated":
        marker = cls("terminated")
        marker.state = state
        return marker


@dataclasses.dataclass(frozen=True)
class Verbatim:
    """An action that goes to `step` even if it is "reset" or "close"."""

    action: Any


def cast_worker_mode(m: str) -> Mode:
    if m not in ("thread", "process"):
        raise ValueError(f"mode must be 'thread' or 'process', not {m!r}")
    return cast(Mode, m)


def serve(env: Any, name: str) -> None:
    """Run `env` for `AsyncEnvironmentWorker.attach(name)`, until that worker is cleaned up."""
    make_env = functools.partial(_GymnasiumStyle, env)
    rt.serve_env(installation.current().connect(), make_env, [0], name=f"ml-starter/{name}")


class _GymnasiumStyle:
    """Gives the host's environment the `reset` and `step` that a pool calls."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def reset(self, seed: int | None) -> tuple[Any, bool]:
        """The info says whether the episode is over already."""
        state = self._env.reset(seed)
        return state, bool(self._env.terminated(state))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, None]:
        state = self._env.step(action)
        return state, 0.0, bool(self._env.terminated(state)), False, None


def _says(action: Any, word: str) -> bool:
    return isinstance(action, str) and action == word


def _plain(action: Any) -> Any:
    return action.action if isinstance(action, Verbatim) else action


class BaseEnvironmentWorker(abc.ABC, Generic[State, Action]):
    """Holds one environment: send it an action, then get its state."""

    seed: int | None = 1337
    _stream: int | None = None
    """Which sequence of seeds is this worker's: its rank, or else its place in its pool."""
    _resets = 0

    @abc.abstractmethod
    def send_action(self, action: Action | Verbatim | str) -> None: ...

    @abc.abstractmethod
    def get_state(self) -> State | Terminated: ...

    @abc.abstractmethod
    def cleanup(self) -> None: ...

    def _next_seed(self) -> int | None:
        if self.seed is None:
            return None
        self._resets += 1
        entropy = [self.seed, self._stream or 0, self._resets]
        return int(np.random.default_rng(entropy).integers(2**31))


class SyncEnvironmentWorker(BaseEnvironmentWorker[State, Action]):
    """Steps inside `send_action`, and needs no server."""

    def __init__(self, env: Any, seed: int | None = 1337) -> None:
        self.env = env
        self.seed = seed
        self.state: Any = None
        self._has_state = False

    @classmethod
    def from_environment(
        cls, env: Any, num_workers: int
    ) -> "list[SyncEnvironmentWorker[State, Action]]":
        workers = [cls(copy.deepcopy(env)) for _ in range(num_workers)]
        _number_workers(workers)
        return workers

    def send_action(self, action: Action | Verbatim | str) -> None:
        if _says(action, "close"):
            raise ValueError("a synchronous worker cannot be closed")
        if _says(action, "reset"):
            state = self.env.reset(self._next_seed())
        else:
            state = self.env.step(_plain(action))
        self.state = Terminated.at(state) if self.env.terminated(state) else state
        self._has_state = True

    def get_state(self) -> State | Terminated:
        if not self._has_state:
            raise RuntimeError("the environment has not been reset")
        return cast(State, self.state)

    def cleanup(self) -> None:
        pass


class AsyncEnvironmentWorker(BaseEnvironmentWorker[State, Action]):
    """Steps in a thread or a process. `manager` and `daemon` have no effect."""

    def __init__(
        self,
        env: Any,
        manager: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        seed: int | None = 1337,
        cleanup_time: float = 5.0,
        mode: Mode = "process",
        daemon: bool = True,
    ) -> None:
        self._open(
            uuid.uuid4().hex,
            seed,
            make_env=functools.partial(_GymnasiumStyle, env),
            **{"threads" if cast_worker_mode(mode) == "thread" else "processes": 1},
        )
        self._stream, self.cleanup_time = rank, cleanup_time
        self.rank, self.world_size = rank or 0, world_size or 1

    def _open(self, name: str, seed: int | None, **options: Any) -> None:
        self.seed, self.cleanup_time, self.rank, self.world_size = seed, 5.0, 0, 1
        run = installation.current().connect()
        self._pool = rt.EnvPool(run, 1, name=f"ml-starter/{name}", **options)
        self._unread: deque[Any] = deque()
        self._is_due = self._has_just_died = False

    @classmethod
    def from_environment(
        cls, env: Any, num_workers: int
    ) -> "list[AsyncEnvironmentWorker[State, Action]]":
        return [cls(env, rank=rank, world_size=num_workers) for rank in range(num_workers)]

    @classmethod
    def attach(cls, name: str, seed: int | None = 1337) -> "AsyncEnvironmentWorker[State, Action]":
        """A worker whose environment runs wherever `serve` is called with that name."""
        worker = cls.__new__(cls)
        worker._open(name, seed)
        return worker

    def send_action(self, action: Action | Verbatim | str) -> None:
        if _says(action, "close"):
            self.cleanup()
            return
        if _says(action, "reset"):
            self._unread.clear()
            send = functools.partial(self._pool.reset, seeds=[self._next_seed()])
        else:
            if self._is_due:
                self._unread.append(self._receive())
            send = functools.partial(self._pool.send, {0: _plain(action)})
        self._is_due = True
        try:
            send()
        except BaseException as error:
            self._is_due = False
            self._unread.append(self._survive(error))

    def get_state(self) -> State | Terminated:
        return cast(State, self._unread.popleft() if self._unread else self._receive())

    def cleanup(self) -> None:
        self._unread.clear()
        self._pool.close(self.cleanup_time)

    def _receive(self) -> Any:
        try:
            (step,) = self._pool.receive()
        except rt.WorkerFailed as error:
            self._is_due = False
            return self._survive(error)
        self._is_due = False
        self._has_just_died &= step.is_reset
        ended = step.info if step.is_reset else step.terminated
        return Terminated.at(step.observation) if ended else step.observation

    def _survive(self, error: BaseException) -> Terminated:
        """A death ends the episode. A second one with no step in between would likely recur."""
        if not (isinstance(error, rt.WorkerFailed) and error.lost) or self._has_just_died:
            raise error
        self._has_just_died = True
        _log.warning("worker %s has lost its episode: %s", self._stream or 0, error)
        return Terminated.at(None)


def _number_workers(workers: Sequence[Any]) -> None:
    for place, worker in enumerate(workers):
        if isinstance(worker, BaseEnvironmentWorker) and worker._stream is None:
            worker._stream = place


def clear_queue(q: Any) -> None:
    with contextlib.suppress(queue.Empty):
        while True:
            q.get_nowait()


_Workers = Sequence[BaseEnvironmentWorker[State, Action]]


class WorkerPool(abc.ABC, Generic[State, Action]):
    """Several workers behind one interface. Subclasses decide the order of their states."""

    def __init__(self, workers: _Workers[State, Action]) -> None:
        if not workers:
            raise ValueError("a pool needs at least one worker")
        self.workers = workers
        _number_workers(workers)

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
            if (reply := pop_first(self._replies)) is not None:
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
            if _says(action, "close"):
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
