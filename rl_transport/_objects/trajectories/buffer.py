"""The handle on one trajectory buffer."""

import enum
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from rl_transport._base.arguments import (
    MAX_BATCH,
    STORED,
    choice,
    flag,
    integer,
    integers,
    real,
    version_label,
)
from rl_transport._base.fork import PerProcess
from rl_transport._base.operations import limit_time, operation
from rl_transport._delivery.buffers import priorities_of
from rl_transport._delivery.consumer import until_finished
from rl_transport._delivery.limits import Limits
from rl_transport._delivery.team import Ranks
from rl_transport._objects.trajectories import gathering, scripts
from rl_transport._objects.trajectories.additions import Track
from rl_transport._objects.trajectories.appending import Allowance, Appender
from rl_transport._objects.trajectories.gathering import Sample
from rl_transport._objects.trajectories.replica import Replica
from rl_transport._objects.trajectories.sampling import Gather, Sampler
from rl_transport._objects.trajectories.starts import Query
from rl_transport._objects.trajectories.vector_writer import VectorWriter
from rl_transport._objects.trajectories.writer import TrajectoryWriter
from rl_transport._payload.reader import reading
from rl_transport._payload.writer import Writer
from rl_transport._run.client import ObjectClient
from rl_transport._run.handle import Handle
from rl_transport._run.run import Run
from rl_transport._values.containers import Path

_MAX_LENGTH = 100_000
_MAX_ENVIRONMENTS = 2**20


class TrajectoryBuffer(Handle):
    """Episodes of steps with one layout, sampled as windows or as n-step transitions.

    Redis stores each step once, compressed, and evicts the oldest. A handle that samples keeps a
    copy in its own process, and draws from that. With ranks, it keeps only its share of the
    episodes. `sampler` is "uniform", or "prioritized" by priority ** `exponent`. With
    `samples_per_insert`, whichever side gets more than `slack` samples ahead of that rate waits.
    """

    @operation
    def __init__(
        self,
        run: Run,
        name: str,
        *,
        max_steps: int | None = STORED,
        max_bytes: int | str | None = STORED,
        min_steps: int = STORED,
        sampler: str = STORED,
        exponent: float = STORED,
        samples_per_insert: float | None = STORED,
        slack: float | None = STORED,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        given = locals()
        settings = {setting: given[setting] for setting in scripts.TRAJECTORIES.settings}
        seed = None if seed is None else integer("seed", seed, high=2**64)
        self._ranks = ranks = Ranks.checked(rank, world_size)
        fields = {"role": "replay", "rank": rank}
        client = ObjectClient(run, name, scripts.TRAJECTORIES, settings, fields, reads=False)
        self._client, allowance = client, Allowance(client.title)
        destination = Limits(client, "max_steps").destination(scripts.APPEND, allowance.note)
        self._writer = Writer(client, destination, "redis")
        self._appender = PerProcess(functools.partial(Appender, client, self._writer, allowance))
        self._replica = PerProcess(functools.partial(Replica, client, ranks))
        self._sampler = Sampler(client, self._replica, seed)

    @property
    def rank(self) -> int:
        return self._ranks.rank

    @property
    def world_size(self) -> int:
        return self._ranks.world_size

    def writer(self, *, worker: int | None = None) -> TrajectoryWriter:
        """A writer for one environment. `worker` is only a label."""
        self._appender.here.check()
        new_track = functools.partial(Track, version_label(worker, "worker"))
        return TrajectoryWriter(self._client, self._appender, self._replica, new_track)

    def vector_writer(
        self, size: int, *, autoreset: str | enum.Enum = "next_step", worker: int | None = None
    ) -> VectorWriter:
        """A writer for `size` environments that are stepped together.

        `autoreset` is "next_step" if they are reset by the step after an episode's end, as in
        Gymnasium. It is "same_step" if the final step resets them, as in Isaac Lab and SB3. A
        Gymnasium vector environment's `autoreset_mode` will do too.
        """
        self._appender.here.check()
        size, worker = integer("size", size, 1, _MAX_ENVIRONMENTS), version_label(worker, "worker")
        mode = autoreset.name.lower() if isinstance(autoreset, enum.Enum) else autoreset
        is_next = choice("autoreset", mode, ("next_step", "same_step")) == "next_step"
        return VectorWriter(self._client, self._appender, self._replica, worker, size, is_next)

    @operation
    def flush(self, timeout: float | None = None) -> None:
        """Wait until the server has every step and priority that this handle was given."""
        limit_time(timeout)
        self._appender.here.flush()
        self._replica.here.write_back()
        self._replica.here.report_losses()

    @operation
    def sync(self, timeout: float | None = None) -> None:
        """Wait until this learner's copy has all the steps and priorities that are confirmed."""
        limit_time(timeout)
        self._replica.here.refresh(writes_back=True)

    @operation
    def sample(
        self,
        count: int,
        length: int = 1,
        *,
        pad: bool = False,
        across_episodes: bool = False,
        timeout: float | None = None,
        copy: bool = True,
        device: Any = None,
    ) -> Sample:
        """Windows of consecutive steps of one episode. Leaves have the shape (count, length, ...).

        With `pad`, a window may run past its episode's end, as zeros where `mask` is False. With
        `across_episodes`, it follows one environment through its resets, which `is_first` marks.
        """
        length = integer("length", length, 1, _MAX_LENGTH)
        crosses = flag("across_episodes", across_episodes)
        query = Query(True, length - 1, flag("pad", pad), crosses_episodes=crosses)
        if crosses and pad:
            raise ValueError("windows across episodes need no padding; leave out pad")
        if crosses and self.world_size > 1:
            raise ValueError(
                "a rank has only its share of the episodes, so its windows cannot cross them. "
                "Open the buffer without rank and world_size, and with another seed in each rank"
            )
        gather = functools.partial(gathering.windows, length=length, crosses_episodes=crosses)
        device = reading(copy, device).device
        limit_time(timeout)
        return self._draw(count, query, gather, device)

    @operation
    def transitions(
        self,
        count: int,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        stack: int = 1,
        obs_key: str | int | Path = "obs",
        reward_key: str | int | Path = "reward",
        timeout: float | None = None,
        copy: bool = True,
        device: Any = None,
    ) -> Sample:
        """Steps with `reward` summed over up to `n_step`, and with `next_obs` and `discount`.

        The target is `reward + discount * value(next_obs)`. With `stack`, each observation comes
        with the ones before it, along a new axis after the batch's. `obs_key` and `reward_key`
        name the fields to read, and a tuple names a nested one.
        """
        n_step = integer("n_step", n_step, 1, _MAX_LENGTH)
        gamma, stack = real("gamma", gamma, high=1), integer("stack", stack, 1, _MAX_LENGTH)
        obs, reward = _path("obs_key", obs_key), _path("reward_key", reward_key)
        if obs[: len(reward)] == reward[: len(obs)]:
            raise ValueError(f"obs_key {obs_key!r} and reward_key {reward_key!r} share a field")
        query = Query(False, n_step, behind=stack - 1, obs=obs, reward=reward)
        gather = functools.partial(gathering.transitions, query=query, gamma=gamma)
        device = reading(copy, device).device
        limit_time(timeout)
        return self._draw(count, query, gather, device)

    def _draw(self, count: int, query: Query, gather: Gather, device: Any) -> Sample:
        count, hurry = integer("count", count, 1, MAX_BATCH), self._appender.here.hurry
        return self._sampler.sample(count, query, gather, device, hurry)

    def batches(self, size: int, **options: Any) -> Iterator[Sample]:
        """Windows if `length` is given, and else transitions, until a draw raises `Finished`."""
        draw = self.sample if "length" in options else self.transitions
        return until_finished(lambda: draw(size, **options))

    @operation
    def set_priorities(self, keys: Any, priorities: Any) -> int:
        """Returns how many of the keys were still stored. The others are ignored.

        This learner draws by them at once, and the others within a few seconds.
        """
        is_array = isinstance(keys, np.ndarray) and keys.dtype.kind == "i" and keys.ndim == 1
        keys = keys if is_array else np.array(integers("keys", keys), np.int64)
        priorities, replica = priorities_of(priorities, len(keys)), self._replica.here
        replica.check()
        return replica.set_priorities(keys, priorities)

    @operation
    def clear(self) -> None:
        """Drop every step, and undo `finish`. The layout stays."""
        self._end_with(scripts.CLEAR)

    @operation
    def finish(self) -> None:
        """Take no new steps any more. Open episodes count as truncated."""
        self._end_with(scripts.FINISH)

    def _end_with(self, script: Any) -> None:
        replica = self._replica.here
        self._appender.here.flush()
        self._client.call(script)
        if replica.state is not None:
            replica.refresh()


def _path(name: str, key: Any) -> Path:
    path = key if isinstance(key, tuple) else (key,)
    if not path or not all(isinstance(part, str | int) for part in path):
        raise TypeError(f"{name} must be a field's name, or a tuple for a nested one, not {key!r}")
    return path
