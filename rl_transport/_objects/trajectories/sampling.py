"""Drawing from a learner's copy, and waiting for steps or for the pacing where that is needed."""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from rl_transport._base import fork
from rl_transport._delivery.limits import Limits
from rl_transport._objects.trajectories import scripts
from rl_transport._objects.trajectories.gathering import Finish, Sample, check_transitions
from rl_transport._objects.trajectories.replica import Replica
from rl_transport._objects.trajectories.replies import Granted
from rl_transport._objects.trajectories.starts import Query
from rl_transport._objects.trajectories.store import Store
from rl_transport._run.client import ObjectClient, Seat
from rl_transport._run.status import Inspection
from rl_transport._run.waiting import rounds

Gather = Callable[[Store, Any, Sample], Finish]

_CREDIT_SECONDS = 0.05
_MOST_SAMPLES_ON_CREDIT = 64


class Sampler:
    """Draws a handle's samples. Under pacing, it asks the server for credit for a few at a time."""

    def __init__(
        self, client: ObjectClient, replica: fork.PerProcess[Replica], seed: int | None
    ) -> None:
        self._client, self._replica = client, replica
        self._limits = Limits(client, "max_steps")
        self._seed, self._forks = None if seed is None else [seed], fork.forks
        self._random = np.random.default_rng(self._seed)
        self._credit, self._credited_at, self._samples_on_credit = 0, 0.0, 1
        self._checked: object = None
        fork.reset_in_children(self)

    def _after_fork(self) -> None:
        if self._seed is not None:
            # A child's draws are repeatable too, but are neither its parent's nor a sibling's.
            self._seed, self._forks = [*self._seed, fork.forks - self._forks], fork.forks
        self._random, self._credit = np.random.default_rng(self._seed), 0

    def sample(
        self, count: int, query: Query, gather: Gather, device: Any, hurry: Callable[[], None]
    ) -> Sample:
        """`hurry` sends this handle's own steps, which may be what the sample waits for."""
        self._client.note_read()
        replica = self._replica.here
        replica.check()
        attempt = functools.partial(self._draw, replica, count, query, gather)
        drawn = attempt()
        if drawn is None:
            signal = self._client.signal("data", counter="reader_wait_us")
            for _ in rounds(signal, functools.partial(self._describe, query)):
                if self._ask(replica, count, query) and (drawn := attempt()):
                    break
                hurry()
        assert drawn
        sample, finish = drawn
        sample.data = finish(device)
        return sample

    def _has_starts(self, replica: Replica, query: Query) -> bool:
        """Needs the lock."""
        if replica.state is None or (store := replica.store) is None:
            return False
        if not query.is_window and self._checked != (checked := (store.layout, query)):
            check_transitions(store.layout, query.obs, query.reward)
            self._checked = checked
        return replica.has_enough() and replica.starts(query).count > 0

    def _can_draw(self, replica: Replica, query: Query) -> bool:
        with replica.lock:
            return self._has_starts(replica, query)

    def _draw(
        self, replica: Replica, count: int, query: Query, gather: Gather
    ) -> tuple[Sample, Finish] | None:
        with replica.lock:
            if not self._has_starts(replica, query):
                return None
            if replica.log.settings["samples_per_insert"]:
                if self._credit < count:
                    return None
                self._credit -= count
            store, sample = replica.store, Sample()
            assert store is not None
            at, sample.probabilities = replica.starts(query).draw(count, self._random)
            sample.keys, sample.versions = store.keys[at], store.versions[at]
            replica.sampled += count
            return sample, gather(store, at, sample)

    def _ask(self, replica: Replica, count: int, query: Query) -> bool:
        """Returns whether a draw is worth trying. Raises if waiting cannot help."""
        can_draw = functools.partial(self._can_draw, replica, query)
        if not (has_starts := can_draw()):
            replica.refresh(unless=can_draw)
            has_starts = can_draw()
        if has_starts and (self._credit >= count or not replica.log.settings["samples_per_insert"]):
            return True
        is_quick = time.monotonic() < self._credited_at + _CREDIT_SECONDS
        ahead = min(_MOST_SAMPLES_ON_CREDIT, 2 * self._samples_on_credit) if is_quick else 1
        size = count - self._credit if has_starts else 0

        def ask(seat: Seat) -> Granted:
            named: dict[str, Any] = {"size": size, "most": size + (ahead - 1) * count}
            named["cursor"] = replica.log.cursor
            return self._client.call_from(seat, scripts.DRAW, opened=seat.fields["opened"], **named)

        reply = self._client.with_seat(ask)
        if reply.status == b"ok":
            with replica.lock:
                self._credit += reply.granted
            self._credited_at, self._samples_on_credit = time.monotonic(), ahead
        elif reply.status == b"behind_log":
            self._client.signal("data", counter="reader_wait_us").ring()
        else:
            self._client.check(
                reply,
                so=lambda: (
                    f", and has no {query} to offer: {self._lack(query, self._client.inspect())}"
                ),
                **self._limits.facts_of_read(
                    replica.log.settings.get("min_steps"), lambda: reply.details
                ),
            )
        return reply.status == b"ok"

    def _lack(self, query: Query, found: Inspection) -> str:
        settings, has_starts = found.settings, self._can_draw(self._replica.here, query)
        if found.stats["items"] < settings["min_steps"]:
            return f"it needs {settings['min_steps']} steps"
        if has_starts:
            return f"it needs new steps, at {settings['samples_per_insert']} samples per insert"
        if query.crosses_episodes:
            return "no environment has given this learner enough steps in a row"
        return "no episode that this learner has is long enough for one"

    def _describe(self, query: Query, elapsed: str) -> str:
        found = self._client.inspect()
        stats, cause = found.stats, self._lack(query, found)
        return (
            f"{self._client.title} has had no {query} to draw for {elapsed}: {cause}. "
            f"{self._limits.usage()}, and {stats['writers']} writers are connected"
        )
