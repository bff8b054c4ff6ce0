"""Which rows one kind of sample can start at, and drawing among those."""

from typing import Any, NamedTuple

import numpy as np

from rl_transport._objects.trajectories.chunks import HAS_LAST, TERMINATED
from rl_transport._objects.trajectories.episodes import NOWHERE
from rl_transport._objects.trajectories.store import Store
from rl_transport._values.containers import Path

_FAN_OUT, _MOST_AT_THE_TOP = 32, 2048
_JUST_UNDER_ONE = 1 - 2**-50


class Query(NamedTuple):
    """One kind of sample, as what it needs of the row that it starts at."""

    is_window: bool
    ahead: int
    """How many rows after it, unless the episode has ended."""
    pads: bool = False
    behind: int = 0
    """How many rows before it, or all back to its episode's first."""
    crosses_episodes: bool = False
    obs: Path = ()
    reward: Path = ()
    """Where a transition finds these two in a step."""

    def __str__(self) -> str:
        if self.is_window:
            return f"window of {self.ahead + 1} steps"
        return f"transition with n_step={self.ahead} and stack={self.behind + 1}"


class SumTree:
    """Draws positions in proportion to their weights.

    Each node is computed anew from its children, so rounding errors never pile up.
    """

    def __init__(self, weights: Any) -> None:
        self._levels = []
        while True:
            self._levels.append(np.pad(weights, (0, -len(weights) % _FAN_OUT)))
            if len(weights) <= _MOST_AT_THE_TOP:
                break
            weights = self._levels[-1].reshape(-1, _FAN_OUT).sum(1)
        self.weights = self._levels[0]

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def set(self, at: Any, weights: Any) -> None:
        self.weights[at] = weights
        for below, level in zip(self._levels, self._levels[1:], strict=False):
            children, at = below.reshape(-1, _FAN_OUT), at // _FAN_OUT
            if len(at) >= len(children):
                level[: len(children)] = children.sum(1)
            else:
                level[at] = children.take(at, 0).sum(1)

    def draw(self, count: int, random: np.random.Generator) -> Any:
        uniforms = random.random((len(self._levels), count, 1)) * _JUST_UNDER_ONE
        sums = self._levels[-1].cumsum()
        at = sums.searchsorted(uniforms[0, :, 0] * sums[-1], "right")
        for level, shares in zip(self._levels[-2::-1], uniforms[1:], strict=True):
            sums = level.reshape(-1, _FAN_OUT).take(at, 0).cumsum(1)
            at = at * _FAN_OUT + (sums > shares * sums[:, -1:]).argmax(1)
        return at


class Starts:
    """The rows at which a query's samples can start. Without `exponent`, all are equally likely."""

    def __init__(self, store: Store, query: Query, exponent: float | None) -> None:
        self._store, self._query, self._exponent = store, query, exponent
        self._is_start = np.zeros(store.capacity, bool)
        self._tree = None if exponent is None else SumTree(np.zeros(store.capacity))
        self._waiting: Any = np.zeros(0, np.intp)
        """Rows that lack successors, and may still get them."""
        self._listed: Any = None
        self.count = 0
        self.last_drawn: Any = np.zeros(0, np.intp)
        self.add(store.positions(store.start, store.end))

    def _judge(self, at: Any) -> tuple[Any, Any]:
        """For each row whether it is a start, and whether it may still become one."""
        store, query = self._store, self._query
        episodes, index = store.episodes[at], store.indices[at]
        endings = store.table.endings[episodes]
        later_steps = store.table.steps[episodes] - index - 1
        is_open = endings == 0
        may_grow = is_open
        if query.crosses_episodes:
            later_rows = later_steps + (endings & HAS_LAST > 0)
            fits, may_grow = self._fits_with_sequels(episodes, later_rows), True
        elif query.is_window:
            fits = later_steps + (endings & HAS_LAST > 0) >= query.ahead
            fits |= query.pads & ~is_open
        else:
            fits = later_steps >= query.ahead
            near = np.flatnonzero(~(fits | is_open))
            has_outcome = (endings[near] & TERMINATED > 0) | store.has_last(
                episodes[near], query.obs
            )
            fits[near] = (later_steps[near] > 0) | has_outcome
        is_whole = later_steps >= 0
        if query.behind:
            is_whole &= np.maximum(index - query.behind, 0) >= store.table.first[episodes]
        return fits & is_whole, may_grow & ~fits & is_whole

    def _fits_with_sequels(self, episodes: Any, later_rows: Any) -> Any:
        """Whether enough rows follow, counting those of the same environments' next episodes."""
        store, ahead = self._store, self._query.ahead
        short = np.flatnonzero(later_rows < ahead)
        episodes = episodes[short]
        while len(short):
            heads = store.sequels(episodes)
            short, episodes = short[heads != NOWHERE], store.episodes[heads[heads != NOWHERE]]
            later_rows[short] += store.table.rows(episodes)
            is_short = later_rows[short] < ahead
            short, episodes = short[is_short], episodes[is_short]
        return later_rows >= ahead

    def _mark(self, at: Any, are_starts: Any) -> None:
        self.count += int(np.count_nonzero(are_starts)) - int(np.count_nonzero(self._is_start[at]))
        self._is_start[at], self._listed = are_starts, None
        self.reweigh(at)

    def add(self, at: Any) -> None:
        """Take in new rows, and what has become of the open episodes."""
        at = np.concatenate([self._waiting, at])
        are_starts, may_become = self._judge(at)
        self._waiting = at[may_become]
        self._mark(at, are_starts)

    def remove(self, evicted: Any, heads: Any) -> None:
        """`heads` are the rows whose predecessors have just been evicted."""
        lost = [evicted]
        for _ in range(self._query.behind):
            lost.append(heads)
            heads = self._store.successors[heads]
            heads = heads[heads != NOWHERE]
        at = np.concatenate(lost)
        self._waiting = self._waiting[~np.isin(self._waiting, at)]
        self._mark(at, np.zeros(len(at), bool))

    def reweigh(self, at: Any) -> None:
        if self._tree is not None:
            self._tree.set(at, self._store.priorities[at] ** self._exponent * self._is_start[at])

    def draw(self, count: int, random: np.random.Generator) -> tuple[Any, Any]:
        """Positions, and the probability that each had."""
        if self._tree is not None and (total := self._tree.total):
            self.last_drawn = at = self._tree.draw(count, random)
            return at, self._tree.weights[at] / total
        return self._draw_evenly(count, random), np.full(count, 1 / self.count)

    def _draw_evenly(self, count: int, random: np.random.Generator) -> Any:
        store = self._store
        rows = store.end - store.start
        if 4 * self.count < rows:
            if self._listed is None:
                self._listed = np.flatnonzero(self._is_start)
            return self._listed[random.integers(self.count, size=count)]
        while True:  # Most rows are starts, so it is cheapest to draw rows and drop the others.
            tries = count * rows // self.count * 9 // 8 + 16
            at = random.integers(store.start, store.end, tries) % store.capacity
            if len(at := at[self._is_start[at]]) >= count:
                return at[:count]
