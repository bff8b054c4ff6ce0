"""The episodes in a learner's copy, and joining the segments that arrive to them."""

from typing import Any, NamedTuple

import numpy as np

from rl_transport._objects.trajectories.chunks import HAS_LAST, TRUNCATED

NOWHERE = -1
_WRITER_BITS = 40
_CURSOR = np.dtype([(name, np.int64) for name in ("episode", "index", "ending", "place", "tail")])
"""An environment's latest episode: its number, the index after its latest step, its ending, its
place in the table, and the serial of its latest row."""
_UNKNOWN = np.array((NOWHERE, 0, TRUNCATED, NOWHERE, NOWHERE), _CURSOR)


class Joints(NamedTuple):
    """For each segment, how it joins what is there."""

    rows: Any
    """How many of its rows are taken: all, or none."""
    places: Any
    tails: Any
    """The serial of the row before it in its episode, or NOWHERE."""


class Episodes:
    """A table of the episodes that have rows here, or are open. Places in it are reused."""

    def __init__(self) -> None:
        self.steps: Any = np.zeros(0, np.int64)
        """How many it has so far, counted from its true beginning."""
        self.first: Any = np.zeros(0, np.int64)
        """The index of its first row that is here."""
        self.endings: Any = np.zeros(0, np.uint8)
        self.lacks: Any = np.zeros(0, np.int32)
        """Which of the store's `lacks` describes its last row."""
        self.sequels: Any = np.zeros(0, np.int64)
        """The serial of the first row of its environment's next episode, or NOWHERE."""
        self.free: list[int] = []
        self._environments: Any = np.zeros(0, np.int64)
        """Sorted. Each is the number of a handle, followed by that of one of its writers."""
        self._cursors: Any = np.zeros(0, _CURSOR)

    def rows(self, places: Any) -> Any:
        """Like `steps`, but with the last row."""
        return self.steps[places] + (self.endings[places] & HAS_LAST != 0)

    def join(self, sources: Any, segments: Any, lacks: Any, stored: range) -> Joints:
        """Take in segments, whose rows get the serials that follow those `stored`."""
        environments = sources << _WRITER_BITS | segments[:, 0]
        order = environments.argsort(kind="stable")
        _, episodes, firsts, steps, endings = segments.T.take(order, 1)
        environments = environments[order]
        is_head = np.diff(environments, prepend=NOWHERE) != 0
        heads = np.flatnonzero(is_head)
        at = self._find(environments[heads], stored.start)
        known = self._cursors[at]

        def before(values: Any, name: str) -> Any:
            """For each segment, the value of the one before it in its environment."""
            shifted = np.empty_like(values)
            shifted[1:], shifted[heads] = values[:-1], known[name]
            return shifted

        def carried(values: Any, inherits: Any, name: str) -> Any:
            """Where a segment inherits, the value comes from the one before it."""
            values[heads] = np.where(inherits[heads], known[name], values[heads])
            givers = np.where(inherits & ~is_head, 0, np.arange(len(values)))
            return values[np.maximum.accumulate(givers)]

        indices = firsts + steps
        was_open, advance = before(endings, "ending") == 0, episodes - before(episodes, "episode")
        goes_on = was_open & (advance == 0) & (before(indices, "index") == firsts)
        is_new = ~goes_on & (steps > 0)
        is_taken = goes_on | is_new
        rows = (steps + (endings & HAS_LAST != 0)) * is_taken
        ends = stored.stop + _unsorted(rows, order).cumsum()[order]
        places = np.full(len(rows), NOWHERE)
        places[is_new] = self._new(firsts[is_new])
        places = carried(places, goes_on, "place")
        tails = carried(np.where(rows, ends - 1, NOWHERE), goes_on & (rows == 0), "tail")
        earlier_places, earlier_tails = before(places, "place"), before(tails, "tail")

        self.steps[places[is_taken]] = indices[is_taken]
        is_cut_off = was_open & ~goes_on  # a chunk was lost in between
        self._end(earlier_places[is_cut_off], earlier_tails[is_cut_off], TRUNCATED, stored.start)
        ended = np.flatnonzero(is_taken & (endings != 0))
        self._end(places[ended], tails[ended], endings[ended], stored.start)
        self.lacks[places[ended]] = lacks[order[ended]]
        follows = is_new & ~was_open & (advance == 1) & (firsts == 0)
        follows &= earlier_tails >= stored.start
        self.sequels[earlier_places[follows]] = (ends - rows)[follows]

        latest, cursors = np.append(heads[1:], len(rows)) - 1, self._cursors
        for name, values in zip(
            cursors.dtype.names, (episodes, indices, endings, places, tails), strict=True
        ):
            cursors[name][at] = values[latest]
        joints = rows, places, np.where(goes_on, earlier_tails, NOWHERE)
        return Joints(*(_unsorted(values, order) for values in joints))

    def _find(self, environments: Any, start: int) -> Any:
        """Their cursors. To make room for new ones, it forgets those that lead to nothing."""
        at = self._environments.searchsorted(environments)
        if at[-1] < len(self._environments) and (self._environments[at] == environments).all():
            return at
        self._keep((self._cursors["ending"] == 0) | (self._cursors["tail"] >= start))
        new = environments[~np.isin(environments, self._environments, assume_unique=True)]
        at = self._environments.searchsorted(new)
        self._environments = np.insert(self._environments, at, new)
        self._cursors = np.insert(self._cursors, at, _UNKNOWN)
        return self._environments.searchsorted(environments)

    def _keep(self, is_kept: Any) -> None:
        self._environments, self._cursors = self._environments[is_kept], self._cursors[is_kept]

    def _new(self, firsts: Any) -> Any:
        if (missing := len(firsts) - len(self.free)) > 0:
            size = len(self.steps)
            for name in ("steps", "first", "endings", "lacks", "sequels"):
                setattr(self, name, np.pad(getattr(self, name), (0, max(64, missing, size // 2))))
            self.free += range(size, len(self.steps))
        rest = len(self.free) - len(firsts)
        places = np.array(self.free[rest:], np.int64)
        del self.free[rest:]
        self.first[places], self.endings[places], self.sequels[places] = firsts, 0, NOWHERE
        return places

    def _end(self, places: Any, tails: Any, endings: Any, start: int) -> None:
        self.endings[places] = endings
        self.free += places[tails < start].tolist()

    def truncate(self, source: int | None, start: int) -> None:
        """End the open episodes of a handle that has left, or with None of all."""
        has_left = (self._environments >> _WRITER_BITS == source) | (source is None)
        cursors = self._cursors[has_left & (self._cursors["ending"] == 0)]
        self._end(cursors["place"], cursors["tail"], TRUNCATED, start)
        self._keep(~has_left)


def _unsorted(values: Any, order: Any) -> Any:
    result = np.empty_like(values)
    result[order] = values
    return result
