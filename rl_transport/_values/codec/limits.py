"""Refusing a value that is past the limits, before it is written out.

A value that refers to one list or text many times is small in memory and huge as a frame, and
msgpack's packer cannot be stopped once it has begun. So `weigh` takes a quick look at every value,
and `check_size` measures the few that it finds heavy.
"""

import math
import sys
from collections import OrderedDict, deque
from typing import Any

import numpy as np

from rl_transport._base.errors import CodecError, TooLarge
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._base.text import amount
from rl_transport._values.codec import frame as f
from rl_transport._values.containers import fields_of, is_tensor

LONG = 64 * 2**10
"""Longer bytes and text are worth a walk, to keep them out of the header."""
SHORT = 1024
"""A walk gives all longer ones a buffer of their own."""
MOST_WEIGHT = 2**22
"""What may be packed without measuring. An element weighs 1, and so do 64 bytes."""
NUMBERS = {int, float, bool, type(None)}

_ndarray, _text_length = np.ndarray, str.__len__


class NeedsWalk(Exception):
    """The packer must not be given this value as it is."""


def weigh(level: list[Any], weight: int) -> int:
    """Add these values to `weight`. Raises `NeedsWalk` if that gets too heavy, or if they hold long
    bytes or text, or what msgpack would turn into bytes."""
    size = 0
    while level:
        below: list[Any] = []
        keys: list[Any] = []
        for value in level:
            kind = type(value)
            if kind is _ndarray:
                size += value.nbytes
            elif kind in NUMBERS:
                pass
            elif kind is str or kind is bytes:
                size += (length := len(value))
                if length > LONG:
                    raise NeedsWalk
            elif kind is dict or kind is list or kind is tuple or kind is OrderedDict:
                if (weight := weight + len(value)) > MOST_WEIGHT:
                    raise NeedsWalk
                if kind is dict or kind is OrderedDict:
                    below += value.values()
                    keys += value
                elif len(value) < 16 or not _is_numbers(value):
                    below += value
            elif kind is bytearray or kind is memoryview:
                raise NeedsWalk
        try:
            size += sum(map(_text_length, keys)) if keys else 0
        except unless_interrupt(TypeError):
            below += keys
        level = below
    if (weight := weight + (size >> 6)) > MOST_WEIGHT:
        raise NeedsWalk
    return weight


def _is_numbers(values: Any) -> bool:
    if type(values[0]) not in NUMBERS or type(values[-1]) not in NUMBERS:
        return False
    try:  # Converting each to a float is several times faster than looking at its type.
        math.hypot(*values)
    except unless_interrupt(Exception):
        return False
    return True


def too_much_plain_data() -> CodecError:
    return CodecError(
        f"the value has more than {amount(f.MAX_HEADER)} of plain Python data; use arrays"
    )


def check_size(value: Any) -> None:
    """Raises if the value cannot fit in a frame. One that passes may yet be a little too large."""
    _Measure().of(value, 0)


class _Measure:
    """Looks into each container once, however often it occurs."""

    def __init__(self) -> None:
        # The containers are kept, so that no other object can get one's id meanwhile.
        self._known: dict[int, tuple[int, int, Any]] = {}

    def of(self, value: Any, depth: int) -> tuple[int, int]:
        """The least that it adds to the header, and to the buffers."""
        kind = type(value)
        if kind is str or kind is bytes:
            return (1 + len(value), 0) if len(value) <= SHORT else (1, len(value))
        if kind in NUMBERS:
            return _size_of_number(value), 0
        if isinstance(value, np.ndarray) and value.dtype != object:
            return _as_buffer(value.nbytes)
        if is_tensor(value):
            is_dense = value.layout is sys.modules["torch"].strided and not value.is_meta
            return _as_buffer(value.numel() * value.element_size() * is_dense)
        if id(value) not in self._known and depth < f.MAX_DEPTH:
            self._known[id(value)] = 1, 0, value  # the encoder says so if it contains itself
            self._known[id(value)] = *self._of_children(value, depth), value
        return self._known.get(id(value), (1, 0))[:2]

    def _of_children(self, value: Any, depth: int) -> tuple[int, int]:
        children: Any = value
        if isinstance(value, np.ndarray):
            children = value.flat
        elif not isinstance(value, list | tuple | set | frozenset | deque):
            fields = fields_of(value) or {}
            children = [*fields, *fields.values()] if isinstance(value, dict) else fields.values()
        header, buffers = 1, 0
        for child in children:
            more, size = self.of(child, depth + 1)
            header, buffers = header + more, buffers + size
            if header > f.MAX_HEADER:
                raise too_much_plain_data()
            if buffers > f.MAX_FRAME:
                raise TooLarge(f"the value is too large; the limit is {amount(f.MAX_FRAME)}")
        return header, buffers


def _size_of_number(number: Any) -> int:
    if type(number) is float:
        return 9
    return 1 if number is None else 1 + int(number.bit_length()) // 8


def _as_buffer(size: int) -> tuple[int, int]:
    """One that is too large by itself is left to the encoder, which says where it lies."""
    return 3, 0 if size > f.MAX_FRAME else size
