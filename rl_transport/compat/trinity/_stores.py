"""The two orders in which a queue keeps its groups. Every call waits for one slice at most.

`put` raises `Timeout` while there is no room, and `Finished` once the store is closed. `take` gives
one group. It raises `Timeout` while there is none, and `Finished` when none will come.
"""

import contextlib
import dataclasses
import functools
import random
import time
from collections.abc import Callable, Mapping
from typing import Any

import rl_transport as rt
from rl_transport.compat._host import host_module
from rl_transport.compat._popping import SLICE_SECONDS
from rl_transport.compat.trinity._experience import model_version
from rl_transport.compat.trinity._storage import Users

Group = list[Any]
Priority = Callable[[Group], tuple[float, bool]]
"""A group's priority, and whether it should be kept at all."""

_PRIORITY_OFFSET = 2.0**24  # the host's priorities may be negative, and a replay buffer's may not


@dataclasses.dataclass(frozen=True)
class Replay:
    """The host's settings for priorities and reuse."""

    function: str
    arguments: Mapping[str, Any] = dataclasses.field(hash=False)
    default_decay: float
    cooldown: float | None


class Fifo:
    """Gives each group once, oldest first."""

    def __init__(self, run: rt.Run, name: str, capacity: int, **budget: Any) -> None:
        self._queue = rt.Queue(
            run, name, max_waiting=capacity, max_attempts=None, groups=["default"], **budget
        )
        self.users = Users(self._queue)

    def put(self, group: Group) -> None:
        self._queue.put(group, version=model_version(group[0]), timeout=SLICE_SECONDS)

    def take(self, min_version: int | None) -> rt.Batch:
        try:
            return self._queue.get(min_version=min_version, timeout=SLICE_SECONDS)
        except rt.WorkerFailed as failure:  # the host replaces writers that it has killed
            time.sleep(SLICE_SECONDS)
            raise rt.Timeout(str(failure)) from None

    def length(self) -> int:
        return int(self._queue.stats()["depth"])


class Prioritized:
    """A read removes its group. One that will be reused waits out its cool-down in a queue.

    So it takes no capacity meanwhile, and any function of the host's can give its next priority.
    """

    def __init__(
        self, run: rt.Run, name: str, capacity: int, replay: Replay, **budget: Any
    ) -> None:
        self._priority = _priority_function(replay)
        self._cooldown = replay.cooldown
        self._ready = rt.ReplayBuffer(
            run, name, max_items=capacity, sampler="highest", evict="lowest", max_uses=1, **budget
        )
        self._cooling = rt.Queue(
            run, f"{name}/cooling", when_full="drop_oldest", groups=["default"], **budget
        )
        self.users = Users(self._cooling)  # so closing also turns reuse off

    def put(self, group: Group) -> None:
        if self._bring_back():
            raise rt.Finished(f"{self._ready.name} is closed, and takes no new experiences")
        self._add(group)

    def take(self, min_version: int | None) -> rt.Batch:
        closed = self._bring_back()
        try:
            batch = self._ready.sample(
                1, min_version=min_version, timeout=0 if closed else SLICE_SECONDS
            )
        except (rt.Timeout, rt.WorkerFailed) as error:
            if closed:
                raise rt.Finished(f"{self._ready.name} is closed and empty") from None
            if isinstance(error, rt.WorkerFailed):
                time.sleep(SLICE_SECONDS)
            raise rt.Timeout(str(error)) from None
        group = batch[0].value
        for experience in group:
            experience.info["use_count"] += 1
        if self._cooldown is not None and self._priority(group)[1]:
            with contextlib.suppress(rt.Finished):
                self._cooling.put(group)
        return batch

    def length(self) -> int:
        self._bring_back()
        return int(self._ready.stats()["items"])

    def _add(self, group: Group) -> None:
        priority, keep = self._priority(group)
        if keep:
            shifted = max(float(priority) + _PRIORITY_OFFSET, 0.0)
            self._ready.add(group, priority=shifted, version=model_version(group[0]))

    def _bring_back(self) -> bool:
        """Offer the groups that have cooled down again. Returns whether the store is closed."""
        while True:
            stats = self._cooling.stats()
            if not stats["depth"] or stats["oldest_age_seconds"] < (self._cooldown or 0):
                return bool(stats["finished"])
            ended = contextlib.suppress(rt.Finished, rt.WorkerFailed)
            with ended, self._cooling.get(at_least=0) as batch:
                for group in batch.values:
                    self._add(group)


def _linear_decay(group: Group, decay: float) -> tuple[float, bool]:
    info = group[0].info
    return info["model_version"] - decay * info["use_count"], True


def _limited_decay(
    group: Group, decay: float, use_count_limit: int = 3, sigma: float = 0.0
) -> tuple[float, bool]:
    priority = _linear_decay(group, decay)[0] + random.gauss(0.0, sigma)
    return priority, use_count_limit <= 0 or group[0].info["use_count"] < use_count_limit


_BUILT_IN: dict[str, Any] = {
    "linear_decay": _linear_decay,
    "decay_limit_randomization": _limited_decay,
}


def _priority_function(replay: Replay) -> Priority:
    """By its name: from the host's registry, or else one of its built-in ones."""
    name, arguments = replay.function, replay.arguments
    found = _registered(name)
    if isinstance(found, type):  # as in 0.6
        function = found(**{**found.default_config(), **arguments})  # type: ignore[attr-defined]
        return lambda group: function(item=group)
    if found is not None:  # as in 0.2
        return lambda group: (found(item=group, **arguments), True)
    if name not in _BUILT_IN:
        raise ValueError(f"no priority function is called {name!r}")
    return functools.partial(_BUILT_IN[name], **{"decay": replay.default_decay, **arguments})


def _registered(name: str) -> Any:
    for module in ("trinity.buffer.storage", "trinity.buffer.queue"):
        if (registry := getattr(host_module(module), "PRIORITY_FUNC", None)) is not None:
            return registry.get(name)
    return None
