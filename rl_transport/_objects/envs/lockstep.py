"""A pool that steps all its environments together. The vector environments are built on it."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_transport._base.arguments import integers, text
from rl_transport._base.errors import WorkerFailed
from rl_transport._base.operations import limit_time, operation
from rl_transport._objects.envs import attributes
from rl_transport._objects.envs.calling import Order
from rl_transport._objects.envs.columns import Column, merge
from rl_transport._objects.envs.dispatcher import NO_RESETS, USUAL
from rl_transport._objects.envs.messages import Mode, as_index
from rl_transport._objects.envs.pool import EnvPool
from rl_transport._objects.envs.results import Piece, piece_of
from rl_transport._objects.envs.spaces import portable
from rl_transport._run.run import Run

_OUT_OF_STEP = "reset() all environments first: they are new, or a call has failed"


class MissingAttribute(WorkerFailed, AttributeError):
    """Callers of a local vector environment catch AttributeError, and `hasattr` does too."""


class _VectorPool(EnvPool):
    """A pool whose servers send results that are ready for a batch of arrays."""

    def __init__(self, run: Run, size: int, mode: Mode, **options: Any) -> None:
        self._mode = mode
        super().__init__(run, size, **options)


class Results(NamedTuple):
    """Each environment's latest results, in the order of the ids."""

    observations: Column
    rewards: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    infos: Column
    finals: dict[int, tuple[Any, Any]]
    """The last observation and info of each episode that has ended and been restarted."""


class Lockstep:
    """The part that Gymnasium's and Stable-Baselines3's vector environments have in common."""

    def __init__(
        self, run: Run, size: int, mode: Mode, timeout: float | None, **options: Any
    ) -> None:
        self.pool: EnvPool = _VectorPool(run, size, mode, **options)
        self.timeout = timeout
        self.is_in_step = False
        """Its owner sets this once it has taken in the replies. Every request clears it."""
        self._ids = range(self.pool.size)
        self._steps: list[Order] = []
        """The orders of the last step, unless there has been a reset since."""

    @contextlib.contextmanager
    def closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.pool.__exit__(type(error), error, error.__traceback__)
            raise

    def require_in_step(self) -> None:
        if not self.is_in_step:
            raise ValueError(_OUT_OF_STEP)

    def reset(self, ids: Iterable[int], seeds: Any, options: Mapping[str, Any] | None) -> None:
        self.is_in_step, self._steps = False, []
        self.pool.reset(ids, seeds=seeds, options=options, timeout=self.timeout)

    @operation
    def send(self, actions: Any) -> None:
        """`actions` is an array or a list, with one for every environment."""
        self._begin_step(actions)
        self._steps = self.pool._dispatcher.send(self._ids, actions, NO_RESETS)

    @operation
    def receive(self) -> Results:
        """Once all replies that are due have come."""
        limit_time(self.timeout)
        return self.pool._dispatcher.receive(math.inf, True, USUAL, self._gather)

    @operation
    def step(self, actions: Any) -> Results:
        self._begin_step(actions)
        dispatcher, is_done = self.pool._dispatcher, None
        if self._steps and type(actions) is np.ndarray:
            is_done = dispatcher.repeat(self._steps, actions)
        if is_done:
            return self._gather()
        if is_done is None:
            self._steps = dispatcher.send(self._ids, actions, NO_RESETS)
        return dispatcher.receive(math.inf, True, USUAL, self._gather)

    def _begin_step(self, actions: Any) -> None:
        self.require_in_step()
        if len(actions) != len(self._ids):
            raise ValueError(f"there are {len(actions)} actions for {len(self._ids)} environments")
        limit_time(self.timeout)
        self.is_in_step = False

    def _pieces(self) -> list[Piece]:
        """An environment that a reset has left out still has its result with its last order."""
        if self._steps:
            return [(order, order.ids, order.columns) for order in self._steps]
        by_order, latest = defaultdict(list), self.pool._dispatcher.tracker.latest
        for number in self._ids:
            by_order[latest[number]].append(number)
        return [piece_of(order, ids) for order, ids in by_order.items()]

    def _gather(self) -> Results:
        size, observations, infos, finals = len(self._ids), [], [], {}
        tracker = self.pool._dispatcher.tracker
        if len(tracker.running) < size:  # a question in between has reported the failure
            raise ValueError(_OUT_OF_STEP)
        rewards, terminated, truncated = np.empty(size), np.empty(size, bool), np.empty(size, bool)
        has_infos = False
        for order, ids, columns in self._pieces():
            index = as_index(ids)
            observation, rewards[index], terminated[index], truncated[index], info = columns
            observations.append((index, len(ids), observation))
            infos.append((index, len(ids), info))
            if order.reply:
                has_infos |= "info" in order.reply
                finals.update(order.reply.get("finals", ()))
        tracker.ready = {}
        merged = merge(infos, size) if has_infos else {}
        return Results(merge(observations, size), rewards, terminated, truncated, merged, finals)

    def ask(
        self,
        question: str,
        name: str,
        arguments: Iterable[Any] = (),
        keywords: Mapping[str, Any] | None = None,
        *,
        ids: Iterable[int] | None = None,
        path: tuple[str, ...] = (),
        **waiting: float | None,
    ) -> list[Any]:
        """Each environment's answer to one of the questions in `attributes`."""
        numbers = list(range(self.pool.size)) if ids is None else integers("ids", ids)
        named = {key: portable(value) for key, value in (keywords or {}).items()}
        asked = path, text("name", name), list(map(portable, arguments)), named
        timeout = waiting.get("timeout", self.timeout)
        answers = self.pool.call(question, *asked, ids=numbers, timeout=timeout)
        results, missing = [], {}
        for number, (kind, value) in zip(numbers, answers, strict=True):
            if kind == attributes.MISSING:
                missing[number] = value
            elif kind == attributes.LAYER:
                value = RemoteEnv(self, number, (*path, name))
            elif kind == attributes.METHOD:
                value = functools.partial(self._call_one, number, path, name)
            results.append(value)
        if missing:
            error = MissingAttribute(f"environment {min(missing)}: {missing[min(missing)]}")
            error.ids, error.lost = sorted(missing), []
            raise error
        return results

    def _call_one(
        self, number: int, path: tuple[str, ...], name: str, /, *arguments: Any, **keywords: Any
    ) -> Any:
        return self.ask(attributes.CALL, name, arguments, keywords, ids=[number], path=path)[0]

    def common_space(self, name: str) -> Any:
        first, *others = self.ask(attributes.GET, name)
        for number, space in enumerate(others, 1):
            if space != first:
                raise ValueError(f"the {name} of environment {number} is {space}, not {first}")
        return first


class RemoteEnv:
    """Stands for one environment. Reading or setting an attribute, or calling it, goes there."""

    def __init__(self, lockstep: Lockstep, number: int, path: tuple[str, ...] = ()) -> None:
        ask = functools.partial(lockstep.ask, ids=[number], path=path)
        vars(self).update(_remote_ask=ask, _remote_title=".".join([f"envs[{number}]", *path]))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Python itself asks for these, as in `copy`
            raise AttributeError(name)
        return self._remote_ask(attributes.GET, name)[0]

    def __setattr__(self, name: str, value: Any) -> None:
        self._remote_ask(attributes.SET, name, [value])

    def __repr__(self) -> str:
        return f"<remote {self._remote_title}>"
