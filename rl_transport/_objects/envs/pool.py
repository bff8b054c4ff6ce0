"""The trainer's end of remote environments."""

import functools
import itertools
import math
import multiprocessing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, overload

import numpy as np

from rl_transport._base.arguments import choice, flag, integer, integers, text
from rl_transport._base.cores import usable_cores
from rl_transport._base.errors import TransportError
from rl_transport._base.fork import reset_in_children
from rl_transport._base.operations import limit_time, on_failure, operation
from rl_transport._objects.envs import scripts
from rl_transport._objects.envs.calling import PoolCaller, Question
from rl_transport._objects.envs.columns import from_stacked
from rl_transport._objects.envs.dispatcher import Dispatcher
from rl_transport._objects.envs.local_servers import LocalServers
from rl_transport._objects.envs.messages import UNSEEDED, Mode
from rl_transport._objects.envs.results import Step, Steps, listed, pieces_of, stacked_steps
from rl_transport._objects.envs.spaces import register_spaces
from rl_transport._objects.envs.tracker import Failure, worker_failed
from rl_transport._payload.reader import reading
from rl_transport._run.handle import Handle
from rl_transport._run.run import Run

_MAX_ENVS = 100_000
_MAX_SEED = 2**256  # Gymnasium gives an unseeded environment a seed of 128 bits
Seeds = int | Iterable[int | None] | Mapping[int, int | None] | None


class EnvPool(Handle):
    """Environments 0 to `size` - 1, wherever `serve_env` runs them. Closing ends those calls.

    With `make_env`, the pool runs them itself, in that many `processes` (by default one a core) or
    `threads`, and starts one that has died again at the next `reset`. `start_method` is that of
    `multiprocessing`. One pool is open at a time: a newer one takes over.
    """

    _mode = Mode.POOL

    @operation
    def __init__(
        self,
        run: Run,
        size: int,
        *,
        name: str = "envs",
        make_env: Callable[..., Any] | None = None,
        processes: int | None = None,
        threads: int | None = None,
        via: str = "auto",
        compress: bool = False,
        start_method: str | None = None,
    ) -> None:
        self._size = integer("size", size, 1, _MAX_ENVS)
        given = [count for count in (processes, threads) if count is not None]
        if len(given) > (make_env is not None):
            raise ValueError("give processes or threads, not both, and only with make_env")
        if start_method is not None:
            choice("start_method", start_method, multiprocessing.get_all_start_methods())
            if make_env is None or threads is not None:
                raise ValueError("start_method is only for a pool that starts processes")
        local = None
        if make_env is not None:
            count = integer("processes or threads", given[0] if given else usable_cores(), 1)
            shares = [range(first, self._size, count) for first in range(min(count, self._size))]
            local = LocalServers(
                run,
                make_env,
                shares,
                threads is not None,
                start_method,
                name=name,
                via=via,
                compress=compress,
            )
        register_spaces()
        self._client, self._ends = scripts.open_seat(run, name, {"role": "pool"}, via, compress)
        self._dispatcher = Dispatcher(self._client, self._ends, self._size, self._mode, local)
        reset_in_children(self)
        if local is not None:
            self._client.attach(local)
            self._client.upkeep.defer_until_collected(self, local.stop)
            try:
                self._dispatcher.start_servers(range(self._size))
            except BaseException as error:
                self._client.close(error)
                raise

    def _after_fork(self) -> None:
        self._dispatcher = Dispatcher(self._client, self._ends, self._size, self._mode, None)

    @property
    def size(self) -> int:
        return self._size

    @operation
    def reset(
        self,
        ids: Iterable[int] | None = None,
        *,
        seeds: Seeds = None,
        options: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Reset environments, by default all, once they are served. `receive` gives the results.

        Replies to earlier requests are discarded. `seeds` has one for each id, or is a number to
        which each environment adds its id.
        """
        limit_time(timeout)
        numbers = self._ids(ids)
        more = {} if options is None else {"options": dict(options)}
        each = zip(numbers, _each_seed(seeds, numbers), strict=True)
        self._dispatcher.reset({number: {"seed": seed, **more} for number, seed in each})

    @operation
    def send(
        self,
        actions: Any,
        *,
        ids: Iterable[int] | None = None,
        reset: Iterable[int] = (),
        timeout: float | None = None,
    ) -> None:
        """Send each environment its action, and reset those in `reset`. Waits for none of them.

        `actions` maps ids to actions. With `ids`, it is an array with a row for each of those, a
        list, or a dict or tuple of such. `reset` also takes environments that are new or have
        failed. One that has no server is reset when it gets one.
        """
        limit_time(timeout)
        if ids is not None:
            numbers = self._ids(ids)
            column = from_stacked(actions, len(numbers))
        elif isinstance(actions, Mapping):
            numbers, column = self._ids(actions.keys()), list(actions.values())
        else:
            kind = type(actions).__name__
            raise TypeError(f"without ids, actions must map ids to actions, not be a {kind}")
        resets = dict.fromkeys(self._ids(reset), UNSEEDED)
        if resets and not resets.keys().isdisjoint(numbers):
            raise ValueError("an environment is named twice")
        self._dispatcher.send(numbers, column, resets)

    @overload
    def receive(
        self,
        *,
        at_least: int | None = 1,
        at_most: int | None = None,
        stack: Literal[False] = False,
        timeout: float | None = None,
        copy: bool = True,
        device: Any = None,
    ) -> list[Step]: ...
    @overload
    def receive(
        self,
        *,
        at_least: int | None = 1,
        at_most: int | None = None,
        stack: Literal[True],
        timeout: float | None = None,
        copy: bool = True,
        device: Any = None,
    ) -> Steps: ...
    @operation
    def receive(
        self,
        *,
        at_least: int | None = 1,
        at_most: int | None = None,
        stack: bool = False,
        timeout: float | None = None,
        copy: bool = True,
        device: Any = None,
    ) -> list[Step] | Steps:
        """The replies so far, in order of completion, once there are `at_least` (None: all due).

        Those beyond `at_most` stay for the next call. With `stack`, they come as arrays.
        `WorkerFailed` is raised once for each failure; its `ids` must then be reset.
        """
        least = None if at_least is None else integer("at_least", at_least, 0, self._size)
        most = None if at_most is None else integer("at_most", at_most, least or 1)
        flag("stack", stack)
        limit_time(timeout)
        dispatcher, how = self._dispatcher, reading(copy, device)
        tracker = dispatcher.tracker

        def take_back(taken: Mapping[int, Any]) -> None:
            with dispatcher.guard.take():
                tracker.take_back(taken)

        def hand_out() -> list[Step] | Steps:
            ready = iter(tracker.ready.items())
            taken = dict(itertools.islice(ready, most))
            pieces = pieces_of(taken)
            steps = stacked_steps(pieces, list(taken)) if stack else listed(pieces)
            on_failure(self, functools.partial(take_back, taken), unless=TransportError)
            tracker.ready = dict(ready)
            return steps

        dispatcher.read_now()
        enough = least if least is not None else most or math.inf
        return dispatcher.receive(enough, least is None, how, hand_out)

    @operation
    def call(
        self,
        name: str,
        /,
        *arguments: Any,
        ids: Iterable[int] | None = None,
        timeout: float | None = None,
        **keywords: Any,
    ) -> list[Any]:
        """Each environment's public attribute of that name or, for a method, its result."""
        limit_time(timeout)
        question, numbers = Question((text("name", name), arguments, keywords)), self._ids(ids)
        register_spaces()
        try:
            self._dispatcher.ask(numbers, question)
        finally:
            question.is_wanted = False
        outcomes = question.outcomes
        if failures := {n: each for n, each in outcomes.items() if isinstance(each, Failure)}:
            raise worker_failed(self._client.title, failures)
        return [outcomes[number][0] for number in numbers]

    @operation
    def stats(self) -> dict[str, Any]:
        """The pool's counters, as a flat dict."""
        if (caller := self._ends.opened(PoolCaller)) is not None:
            caller.report()
        return super().stats()

    def _ids(self, ids: Iterable[int] | None) -> list[int]:
        if ids is None:
            return list(range(self._size))
        is_array = type(ids) is np.ndarray and ids.ndim == 1 and ids.dtype.kind in "iu"
        numbers: list[int] = ids.tolist() if is_array else integers("ids", ids)  # type: ignore[attr-defined]
        if numbers and not 0 <= min(numbers) <= max(numbers) < self._size:
            wrong = max(numbers) if min(numbers) >= 0 else min(numbers)
            raise ValueError(f"there is no environment {wrong} in a pool of {self._size}")
        if len(set(numbers)) < len(numbers):
            raise ValueError("an environment is named twice")
        return numbers


def _each_seed(seeds: Seeds, ids: list[int]) -> list[int | None]:
    if seeds is None:
        return [None] * len(ids)
    if isinstance(seeds, Mapping):
        each = [seeds.get(number) for number in ids]
    elif isinstance(seeds, Iterable):
        each = list(seeds)
    else:
        each = [integer("seeds", seeds, 0, _MAX_SEED) + number for number in ids]
    if len(each) != len(ids):
        raise ValueError(f"there are {len(each)} seeds for {len(ids)} environments")
    return [None if seed is None else integer("seeds", seed, 0, _MAX_SEED) for seed in each]
