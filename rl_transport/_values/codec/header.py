"""Reading a header of format 2. msgpack's C unpacker calls back for all that it does not know."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np

from rl_transport._base.interrupts import ignoring, unless_interrupt
from rl_transport._values.codec import frame as f
from rl_transport._values.codec.blame import blame_reader, malformed
from rl_transport._values.codec.builder import Builder, dtype_of
from rl_transport._values.codec.composites import MAX_COLLISIONS

# A longer header could claim much memory or time, so it is looked over before it is unpacked.
# Nested lists in one of this length can claim 11 MiB, and that grows with the square.
TRUSTED_LENGTH = 2 * 2**10


def _by_code(first: int) -> dict[int, Any]:
    """Where C's `char` has no sign, msgpack reports a negative code as 256 more."""
    codes = enumerate(f.COMMON_DTYPES, first)
    return {each: dtype for code, dtype in codes for each in (code, code + 256)}


_ARRAY_DTYPES, _SCALAR_DTYPES = _by_code(f.FIRST_ARRAY_CODE), _by_code(f.FIRST_SCALAR_CODE)
_UNPACK_SHAPE = {shape.size: shape.unpack for shape in f.SHAPES}
_ndarray, _frombuffer, _unpackb = np.ndarray, np.frombuffer, msgpack.unpackb


def _scalar_only(code: int, data: bytes) -> Any:
    (scalar,) = _frombuffer(data, _SCALAR_DTYPES[code])
    return scalar


unpack_plain = functools.partial(
    _unpackb, ext_hook=_scalar_only, strict_map_key=False, max_array_len=1024, max_map_len=1000
)
"""For a header without buffers or tags, and with containers that are too short to be harmful. It
may raise anything."""


@dataclass(slots=True, eq=False)
class _Tag:
    """Stands at the start of a list until the list is complete."""

    parts: int | None
    build: Callable[..., Any]


def _pairs(flat: list[Any]) -> list[tuple[Any, Any]]:
    if len(flat) % 2:
        raise malformed("a dict has a key without a value")
    return list(zip(flat[::2], flat[1::2], strict=True))


def _scalar(builder: Builder, description: Any) -> Any:
    dtype = dtype_of(description)
    return builder.scalar(dtype, builder.raw(dtype.itemsize))


_TUPLE = _Tag(None, tuple)
_TAGS = {
    bytes([tag]): node
    for tag, node in {
        f.TUPLE: _TUPLE,
        f.DICT: _Tag(None, lambda b, flat: b.mapping(dict, _pairs(flat))),
        f.ORDERED_DICT: _Tag(None, lambda b, flat: b.mapping(OrderedDict, _pairs(flat))),
        f.ARRAY: _Tag(2, lambda b, dtype, shape: b.array(dtype_of(dtype), shape)),
        f.SCALAR: _Tag(1, _scalar),
        f.TENSOR: _Tag(3, lambda b, *parts: b.tensor(*parts)),
        f.PARAMETER: _Tag(4, lambda b, *parts: b.parameter(*parts)),
        f.BYTES: _Tag(1, lambda b, size: b.raw(size)),
        f.TEXT: _Tag(1, lambda b, size: b.text(size)),
        f.BIG_INTEGER: _Tag(1, lambda b, raw: b.big_integer(raw)),
        f.REGISTERED: _Tag(2, lambda b, name, state: b.registered(name, state)),
        f.PICKLE: _Tag(1, lambda b, size: b.pickled(size)),
        f.INSTANCE: _Tag(5, lambda b, *parts: b.instance(*parts)),
    }.items()
}


class HeaderReader(Builder):
    """Unpacks the header of a frame of format 2, and builds the value that it describes."""

    makes_views = True
    """Whether every array lies in the frame. A subclass that overrides `array` turns this off."""
    are_views_final = True
    """Whether `Builder.handed_out` would leave them as they are."""
    _open_tags = 0

    def value(self, header: Any, flags: int) -> Any:
        try:
            if len(header) > TRUSTED_LENGTH and not _is_harmless(header):
                value = self._unpack_long(header, flags)
            else:
                value = _unpackb(
                    header,
                    ext_hook=self._extension,
                    list_hook=self._list if flags else None,
                    strict_map_key=False,
                    unicode_errors="surrogatepass",
                )
        except unless_interrupt(
            ValueError, TypeError, OverflowError, msgpack.UnpackException
        ) as error:
            if self.has_run_code and not isinstance(error, msgpack.ExtraData):
                raise
            raise unpacking_fault(error) from None
        if self._open_tags:
            raise malformed("its header has a tag out of place")
        if self.end != self.host_size or flags & f.HAS_GPU_BUFFERS:
            self.check_size()
        return value

    def _unpack_long(self, header: Any, flags: int) -> Any:
        check_lengths(header)
        unpack = functools.partial(
            _unpackb, ext_hook=self._extension, strict_map_key=False, unicode_errors="surrogatepass"
        )
        # Only a large dict can have too many collisions. Without tags, trying twice is harmless.
        if not flags:
            start = self.end
            with ignoring(ValueError):
                return unpack(header, max_map_len=MAX_COLLISIONS)
            self.end = start
        return unpack(header, list_hook=self._list if flags else None, object_pairs_hook=self._dict)

    def _dict(self, pairs: list[tuple[Any, Any]]) -> Any:
        pairs = list(pairs)
        return self.mapping(dict, pairs) if len(pairs) > MAX_COLLISIONS else dict(pairs)

    def _extension(self, code: int, data: bytes) -> Any:
        if (dtype := _ARRAY_DTYPES.get(code)) is not None:
            if (unpack_shape := _UNPACK_SHAPE.get(len(data))) is None:
                raise malformed("an array has no valid shape")
            if self.makes_views:
                # NumPy checks that the array lies within the data.
                start = self.end + 15 & -16
                array: Any = _ndarray(unpack_shape(data), dtype, self.data, start)
                size = array.nbytes
                if size >= 4096 and start & 63:
                    start = start + 63 & -64
                    array = _ndarray(array.shape, dtype, self.data, start)
                self.end = start + size
                return array if self.are_views_final else self.handed_out(array, start, size)
            return self.array(dtype, unpack_shape(data))
        if (dtype := _SCALAR_DTYPES.get(code)) is not None:
            (scalar,) = _frombuffer(data, dtype)
            return scalar
        if code & 255 == f.TAG_CODE & 255 and data in _TAGS:
            self._open_tags += 1
            return _TAGS[data]
        if 0 <= code < 128:
            return msgpack.ExtType(code, data)
        raise malformed("its header has a node of no known kind")

    def _list(self, node: list[Any]) -> Any:
        if not node or type(tag := node[0]) is not _Tag:
            return node
        self._open_tags -= 1
        del node[0]
        if tag is _TUPLE:
            return tuple(node)
        if tag.parts is None:
            return tag.build(self, node)
        if len(node) != tag.parts:
            raise malformed("its header has a node with the wrong number of parts")
        try:
            return tag.build(self, *node)
        except unless_interrupt(ValueError, TypeError, OverflowError) as error:
            # The builder checks its parts.
            blame_reader(error, "decoding the value in this process")


def _is_harmless(header: Any) -> bool:
    """Whether it is too short for many keys to collide, and has few bytes that start long lists."""
    return len(header) <= 8 * 2**10 and sum(map(bytes(header).count, b"\xdc\xdd")) <= 128


def check_lengths(header: Any) -> None:
    """msgpack makes room for each array's stated length at once, unless it only skips it."""
    scanner = msgpack.Unpacker(max_buffer_size=len(header))
    scanner.feed(header)
    scanner.skip()


def unpacking_fault(error: Exception) -> BaseException:
    # Without its C extension, msgpack reports this process's full stack as bad data.
    if isinstance(error, msgpack.StackError) and isinstance(error.__context__, RecursionError):
        return error.__context__
    return malformed(str(error)[:200] or repr(error))
