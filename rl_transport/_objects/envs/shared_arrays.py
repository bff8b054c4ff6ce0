"""Arrays in shared memory, into which a server writes its results for a pool on its host.

Each environment has a row in them. A server makes new arrays for each pool and is their only
writer, so neither a server that has been replaced nor a newer pool can change what a pool reads.
The server carries out its orders in turn. Once it has answered an environment's latest order, that
row therefore stays as it is until the pool gives another, and only then does the pool read it.
"""

import math
from collections.abc import Callable, Sequence
from operator import countOf
from typing import Any

import numpy as np

from rl_transport._base.interrupts import unless_interrupt
from rl_transport._objects.envs.columns import Column, has_text_keys, is_row, shape_and_dtype, take
from rl_transport._objects.envs.messages import Ids, as_index, compact
from rl_transport._payload.segment import Segment
from rl_transport._run.member import Member
from rl_transport._server import names

_ALIGNMENT = 64
_DEEPEST = 6
_MOST_REMEMBERED = 64
_FLOATS, _BOOLS = frozenset({float}), frozenset({bool})
_NUMBERS = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.int32, np.bool_})


class SharedArrays:
    """The observations, rewards and two flags of the environments of one server."""

    def __init__(self, description: dict[str, Any], segment: Segment) -> None:
        self.description = description
        """What a pool needs to `open` them. `layout` has each array, without any rows."""
        self.number: int = description["number"]
        """A server makes new ones if another pool has had it in between. This tells them apart."""
        self._rows = {number: row for row, number in enumerate(description["ids"])}
        self._remembered: dict[range, tuple[Any, tuple[Column, ...]]] = {}
        memory, count, start = segment.data(0, segment.slot_size), len(self._rows), 0

        def place(empty: Any) -> Any:
            nonlocal start
            array = np.ndarray((count, *empty.shape[1:]), empty.dtype, memory, start)
            start += _room_for(empty, count)
            return array

        self._columns: tuple[Column, ...] = _map_arrays(place, description["layout"])

    @classmethod
    def create(cls, member: Member, ids: list[int], observation: Any) -> "SharedArrays | None":
        """For observations like this one. None if shared memory has no room."""
        try:
            observations = _layout_of(observation, _DEEPEST)
        except unless_interrupt(TypeError):
            observations = []
        layout = observations, np.empty(0), np.empty(0, np.bool_), np.empty(0, np.bool_)
        sizes: list[int] = []
        _map_arrays(lambda empty: sizes.append(_room_for(empty, len(ids))), layout)
        file = f"{member.id}-{(number := next(member.serials))}"
        try:
            segment = Segment.create(names.file_path(member.epoch, file), 1, sum(sizes))
            segment.reserve(0, sum(sizes))
        except unless_interrupt(OSError):
            names.remove_files(member.epoch, [file])
            return None
        return cls({"file": file, "number": number + 1, "ids": ids, "layout": layout}, segment)

    @classmethod
    def open(cls, member: Member, description: dict[str, Any]) -> "SharedArrays":
        path = names.file_path(member.epoch, names.escape(description["file"]))
        return cls(description, Segment.open(path))

    def _look_up(self, ids: Ids) -> tuple[Any, tuple[Column, ...] | None]:
        """The rows of these environments and, if they make a slice, views of those."""
        if type(ids) is range and (found := self._remembered.get(ids)):
            return found
        index = as_index(compact([self._rows[number] for number in ids]))
        if type(index) is not slice:
            return index, None
        found = index, self._take(index)
        if type(ids) is range and len(self._remembered) < _MOST_REMEMBERED:
            self._remembered[ids] = found
        return found

    def _take(self, index: Any) -> tuple[Column, ...]:
        return tuple([each if type(each) is list else take(each, index) for each in self._columns])

    def read(self, ids: Ids) -> tuple[Column, ...]:
        """The four columns. They may be views, so copy what is to be kept."""
        index, views = self._look_up(ids)
        return views or self._take(index)

    def write(self, ids: Ids, columns: Sequence[Sequence[Any]], converts: bool) -> list[int]:
        """Returns the places of the columns that do not fit, and so have to travel otherwise.

        Unless it `converts`, it takes only values that the pool can restore to their types.
        """
        index, arrays = self._look_up(ids)[0], self._columns
        misfits = [] if _fill(arrays[0], index, columns[0], converts) else [0]
        for place, kinds in (1, _FLOATS), (2, _BOOLS), (3, _BOOLS):
            if (_NUMBERS if converts else kinds).issuperset(map(type, values := columns[place])):
                arrays[place][index] = values
            else:
                misfits.append(place)
        return misfits


def _fill(target: Column, index: Any, values: Sequence[Any], converts: bool) -> bool:
    """An assignment would cast and broadcast without a word, so this checks first."""
    kind, count = type(target), len(values)
    if kind is np.ndarray and target.ndim == 1:
        fits = countOf(map(type, values), target.dtype.type) == count or (
            converts and target.dtype == np.int64 and countOf(map(type, values), int) == count
        )
    elif kind is list or countOf(map(type, values), kind) != count:
        return False
    elif kind is np.ndarray:
        fits = countOf(map(shape_and_dtype, values), (target.shape[1:], target.dtype)) == count
    else:
        if kind is dict:
            if countOf(map(tuple, values), tuple(target)) != count:
                return False
            target, values = target.values(), list(map(dict.values, values))
        elif countOf(map(len, values), len(target)) != count:
            return False
        parts = zip(target, zip(*values, strict=True), strict=True)
        return all(_fill(inner, index, part, converts) for inner, part in parts)
    if fits:
        target[index] = values
    return bool(fits)


def _layout_of(value: Any, depth: int) -> Column:
    if is_row(value):
        return np.empty((0, *value.shape), value.dtype)
    if depth and type(value) is dict and has_text_keys(value):
        return {key: _layout_of(part, depth - 1) for key, part in value.items()}
    if depth and type(value) is tuple:
        return tuple(_layout_of(part, depth - 1) for part in value)
    raise TypeError("it has no fixed shape")


def _room_for(empty: Any, count: int) -> int:
    size: int = count * math.prod(empty.shape[1:]) * empty.itemsize
    return size + -size % _ALIGNMENT


def _map_arrays(function: Callable[[Any], Any], layout: Column) -> Any:
    """An empty list stands for observations that have no fixed shape."""
    if type(layout) is dict:
        return {key: _map_arrays(function, part) for key, part in layout.items()}
    if type(layout) is tuple:
        return tuple(_map_arrays(function, part) for part in layout)
    return layout if type(layout) is list else function(layout)
