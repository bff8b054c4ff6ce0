"""AWS DeepRacer's Redis memory backend. docs/migration/deepracer.md lists the differences.

The host numbers each iteration's episodes from 0. Here every iteration has a range of numbers of
its own, so that a late episode cannot be taken for one of the next policy.
"""

import contextlib
import copy
import dataclasses
import itertools
import logging
import operator
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

import rl_transport as rt
from rl_transport.compat._host import host_module, patch, restored
from rl_transport.compat._site import Installation, Site

__all__ = [
    "DeepRacerRedisPubSubMemoryBackendParameters",
    "DeepRacerRolloutBackEnd",
    "DeepRacerTrainerBackEnd",
    "install",
]

_SHALLOW_NETWORK = "DEEP_CONVOLUTIONAL_NETWORK_SHALLOW"
_MAX_EPISODES = 100_000
_CHECK_SECONDS = 1.0
_REPORT_SECONDS = 30.0

_log = logging.getLogger(__name__)
_installation = Installation()


def install(
    url: str | None = None,
    run: str | None = None,
    allow_pickle: bool = False,
    *,
    max_bytes: int | str | None = None,
    heartbeat_timeout: float = 30.0,
) -> None:
    """Make `markov.deepracer_memory` use these backends. Call it in the trainer and each worker.

    Without `url` or $RL_TRANSPORT_URL, the server is the one in the host's parameters. `max_bytes`
    (2 GiB unless stored otherwise) bounds what workers may store ahead of the trainer.
    """
    _installation.site = Site(url, run, allow_pickle, heartbeat_timeout)
    _installation.max_bytes = max_bytes
    patch(
        "markov.deepracer_memory",
        DeepRacerRolloutBackEnd=DeepRacerRolloutBackEnd,
        DeepRacerTrainerBackEnd=DeepRacerTrainerBackEnd,
    )


@dataclasses.dataclass(eq=False)
class DeepRacerRedisPubSubMemoryBackendParameters:
    """`channel` names the job. The trainer need not be told `num_workers`."""

    redis_address: str = ""
    redis_port: int = 6379
    channel: str = f"channel-{uuid.uuid4()}"
    orchestrator_params: dict[str, Any] | None = None
    run_type: str = "trainer"
    orchestrator_type: str = "kubernetes"
    deployed: bool = False
    num_workers: int = 1
    rollout_idx: int = 0
    network_type: Any = _SHALLOW_NETWORK


class _BackEnd:
    """What the trainer's and the workers' memory back ends have in common."""

    def __init__(self, params: Any) -> None:
        self.params = params
        _register_coach_types()
        site = _installation.current()
        if site.url is None:
            host = params.redis_address or "localhost"
            host = f"[{host}]" if ":" in host else host
            site = dataclasses.replace(site, url=f"redis://{host}:{params.redis_port}")
        self._run = site.connect()
        self._handles = contextlib.ExitStack()
        # Two small values: (iteration, whether its fetch has ended), and the number of workers.
        self._progress, self._team = (
            self._handles.enter_context(rt.Weights(self._run, f"{params.channel}/{name}"))
            for name in ("progress", "workers")
        )
        self._last_progress = (0, False)

    def get_endpoint(self) -> dict[str, Any]:
        return {"redis_address": self.params.redis_address, "redis_port": self.params.redis_port}

    def close(self) -> None:
        """Leave the job. This also happens when the process exits."""
        self._handles.close()

    def _trainers_iteration(self) -> int:
        """The iteration that the trainer is fetching, or else the one that it fetches next."""
        if (news := self._progress.poll()) is not None:
            self._last_progress = news.value
        iteration, ended = self._last_progress
        return iteration + ended


class DeepRacerRolloutBackEnd(_BackEnd):
    """Stores one agent's episodes. A worker plays its whole share between two checkpoints."""

    def __init__(self, params: Any, num_consecutive_playing_steps: Any, agent_name: str) -> None:
        _episode_count(num_consecutive_playing_steps)
        if params.num_workers < 1 or params.rollout_idx < 0:
            raise ValueError(
                "num_workers must be at least 1 and rollout_idx at least 0, not "
                f"{params.num_workers} and {params.rollout_idx}"
            )
        super().__init__(params)
        self.agent_name = agent_name
        self._playing_steps = num_consecutive_playing_steps
        self._stored = 0
        self._iteration = self._trainers_iteration()
        if params.rollout_idx < params.num_workers:  # the host ends a surplus worker by itself
            self._publisher = self._handles.enter_context(
                rt.RolloutPublisher(
                    self._run,
                    params.rollout_idx,
                    params.num_workers,
                    name=params.channel,
                    agent=agent_name,
                )
            )
            self._team.publish(params.num_workers)

    def store(self, obj: Any) -> None:
        """Store this worker's next episode. Waits only while the byte budget is full."""
        worker, workers = self.params.rollout_idx, self.params.num_workers
        share = range(worker, _episode_count(self._playing_steps), workers)
        if worker >= workers or not share:
            raise ValueError(f"worker {worker} of {workers} has no share of {share.stop} episodes")
        if not self._stored:
            # A restarted worker may play twice for one checkpoint; it must not run ahead for good.
            self._iteration = min(self._iteration, self._trainers_iteration())
        number = _first_number(self._iteration, workers) + worker + self._stored * workers
        self._publisher.store(obj, number=number, steps=obj.length(), version=self._iteration)
        self._stored += 1
        if self._stored >= len(share):
            # The host now loads the newest checkpoint, so a worker that fell behind catches up.
            self._stored = 0
            self._iteration = max(self._iteration + 1, self._trainers_iteration())


class DeepRacerTrainerBackEnd(_BackEnd):
    """Fetches each iteration's episodes, one at a time, and yields their transitions."""

    def __init__(self, params: Any, agents_params: Iterable[Any]) -> None:
        self._agents = [agent.name for agent in agents_params]
        self._max_steps = _step_cap(params.network_type)
        super().__init__(params)
        self._fetcher = self._handles.enter_context(
            rt.TrainerFetcher(
                self._run, name=params.channel, agents=self._agents, **_installation.budget
            )
        )
        self._opened = time.monotonic()
        self._steps = dict.fromkeys(self._agents, 0)
        self._episodes = 0

    def fetch(
        self, num_consecutive_playing_steps: Any, *, timeout: float | None = None
    ) -> Iterator[dict[str, Any]]:
        """One `{agent: transition or None}` for each time step of one iteration's episodes.

        Episodes that a dead worker has not stored are left out; if that leaves none, this raises
        `WorkerFailed`. `timeout` limits the wait for each episode.
        """
        count = _episode_count(num_consecutive_playing_steps)
        self._steps, self._episodes = dict.fromkeys(self._agents, 0), 0
        iteration = self._trainers_iteration()
        self._progress.publish((iteration, False))
        workers = self._team.latest(timeout=timeout).value
        first = _first_number(iteration, workers)
        failure = None
        for index in range(count):
            try:
                batch = self._wait_for(first + index, index % workers, timeout)
            except rt.Gone:  # read by an earlier fetch of this iteration, which did not end
                continue
            except (rt.WorkerFailed, rt.Finished) as error:
                _log.warning("episode %d of iteration %d is left out: %s", index, iteration, error)
                failure = error
                continue
            episodes = batch[0].value
            lengths = {agent: episode.length() for agent, episode in episodes.items()}
            if self._episodes and sum((*self._steps.values(), *lengths.values())) > self._max_steps:
                break
            batch.ack()
            self._episodes += 1
            self._steps = {agent: steps + lengths[agent] for agent, steps in self._steps.items()}
            transitions = (episode.transitions for episode in episodes.values())
            for step in itertools.zip_longest(*transitions):
                yield dict(zip(episodes, step, strict=True))
        if failure is not None and not self._episodes:
            raise rt.WorkerFailed(f"no episode of iteration {iteration} can come: {failure}")
        self._fetcher.restart(at=_first_number(iteration + 1, workers))
        self._progress.publish((iteration, True))

    def get_rollout_steps(self) -> dict[str, int]:
        return dict(self._steps)

    def get_total_episodes_in_rollout(self) -> int:
        return self._episodes

    def memory_purge(self) -> None:
        """Does nothing: an episode's memory is freed when it is read, and serves the next."""

    def _wait_for(self, number: int, worker: int, timeout: float | None) -> rt.Batch:
        if batch := self._fetcher.fetch([number], at_least=0):  # far quicker than `_has_ended`
            return batch
        # The fetcher would go on waiting for another worker to step in, which none of these does.
        start = reported = time.monotonic()
        patience = _CHECK_SECONDS if timeout is None else min(_CHECK_SECONDS, timeout)
        while True:
            ended = self._has_ended(worker)  # asked first: it may store an episode and then end
            try:
                if batch := self._fetcher.fetch([number], at_least=0):
                    return batch
                if ended:
                    raise rt.WorkerFailed(f"worker {worker} has ended")
                return self._fetcher.fetch([number], timeout=patience)
            except rt.Timeout as error:
                now = time.monotonic()
                text = f"worker {worker} has sent nothing for {now - start:.0f} s. Lately: {error}"
                if timeout is not None and now - start >= timeout:
                    raise rt.Timeout(text) from None
                if now - reported >= _REPORT_SECONDS:
                    _log.warning("%s", text)
                    reported = now

    def _has_ended(self, worker: int) -> bool:
        """One that ended before this trainer started may belong to an earlier launch."""
        workers = self._run.status()["workers"]
        return any(
            (seat["episodes"], seat["worker"]) == (self.params.channel, worker)
            and seat["state"] in ("closed", "failed", "dead")
            and seat["silent_for"] < time.monotonic() - self._opened
            for seat in workers
        )


def _first_number(iteration: int, workers: int) -> int:
    """A multiple of `workers`, so that each number belongs to the worker that plays it."""
    return iteration * workers * _MAX_EPISODES


def _episode_count(playing_steps: Any) -> int:
    count = operator.index(playing_steps.num_steps)
    if not 1 <= count <= _MAX_EPISODES:
        raise ValueError(f"an iteration has 1 to {_MAX_EPISODES:,} episodes, not {count}")
    return count


def _step_cap(network_type: Any) -> int:
    if override := os.environ.get("MAX_MEMORY_STEPS"):
        if not override.isdecimal() or not int(override):
            raise ValueError(f"MAX_MEMORY_STEPS must be a positive whole number, not {override!r}")
        return int(override)
    return 10_000 if getattr(network_type, "value", network_type) == _SHALLOW_NETWORK else 3_000


class _Observation(NamedTuple):
    """Refers to an array, so that a step's next state and the next step's state travel once."""

    position: int


def _register_coach_types() -> None:
    """Lets Intel Coach's Episode and Transition travel without pickle.

    Their getters raise for a field that is None, so both go by their instance dicts.
    """
    types = host_module("rl_coach.core_types")
    if types is None:
        return

    def decode_episode(state: Any) -> Any:
        fields, arrays = state
        episode = restored(types.Episode, fields)
        return _swapped(episode, _Observation, lambda observation: arrays[observation.position])

    rt.register_type(_Observation, "coach.Observation")
    rt.register_type(
        types.Transition, "coach.Transition", vars, lambda state: restored(types.Transition, state)
    )
    rt.register_type(types.Episode, "coach.Episode", _encode_episode, decode_episode)


def _encode_episode(episode: Any) -> Any:
    arrays: list[Any] = []
    seen: dict[int, _Observation] = {}

    def refer(array: Any) -> _Observation:
        if id(array) not in seen:
            seen[id(array)] = _Observation(len(arrays))
            arrays.append(array)
        return seen[id(array)]

    return vars(_swapped(episode, np.ndarray, refer)), arrays


def _swapped(episode: Any, kind: type, swap: Callable[[Any], Any]) -> Any:
    """A copy in whose transitions' dicts, such as states, each value of that kind is swapped."""
    episode = copy.copy(episode)
    episode.transitions = [copy.copy(transition) for transition in episode.transitions]
    for transition in episode.transitions:
        fields = vars(transition)
        for name, field in fields.items():
            if type(field) is dict:
                fields[name] = {k: swap(v) if type(v) is kind else v for k, v in field.items()}
    return episode
