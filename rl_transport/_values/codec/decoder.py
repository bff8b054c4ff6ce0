"""Frame to value, in either format."""

from typing import Any

from rl_transport._base.errors import CodecError, Damaged
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._values.codec import format_1
from rl_transport._values.codec import frame as f
from rl_transport._values.codec.blame import blame_reader, malformed
from rl_transport._values.codec.builder import SPLIT_ABOVE
from rl_transport._values.codec.header import TRUSTED_LENGTH, HeaderReader, unpack_plain
from rl_transport._values.codec.sketch import Sketch

_PREFIX_SIZE, _unpack_prefix = f.PREFIX.size, f.PREFIX.unpack_from


def decode(
    data: bytearray | f.Bytes,
    *,
    shared: bool = False,
    allow_pickle: bool = False,
    device: Any = None,
    gpu_data: Any = None,
) -> Any:
    """The value in `data`, whose arrays are views of it: read-only ones if it is `shared`.

    If the frame lies on a GPU, `data` is its host section and `gpu_data` the rest, as a uint8
    tensor that starts at the first aligned offset after it. `device` is a torch device, None for
    the device that each tensor was written from, or `gpu.UNMOVED`. It may also be a function that
    gives one of the last two, and is called only for tensors that were written from a GPU.

    Raises `Damaged` only if the bytes are proved to be at fault.
    """
    if len(data) > TRUSTED_LENGTH and (value := _plain_value(data)) is not None:
        return value
    reader = HeaderReader(data)
    if shared or len(data) > SPLIT_ABOVE:
        reader.shared, reader.are_views_final = shared, False
    if allow_pickle or device is not None or gpu_data is not None:
        reader.allow_pickle, reader.device, reader.gpu_data = allow_pickle, device, gpu_data
    return read(data, reader)


def loads(data: bytes, *, allow_pickle: bool = False) -> Any:
    if type(data) is bytes and (value := _plain_value(data)) is not None:
        return value
    return decode(bytearray(memoryview(data)), allow_pickle=allow_pickle is True)


def _plain_value(data: Any) -> Any:
    """A short way for plain data, which has no buffers to view. None if it does not apply."""
    size = len(data)
    plain_prefix = b"RLT", 2, size - _PREFIX_SIZE, 0, size
    if _PREFIX_SIZE < size <= SPLIT_ABOVE and _unpack_prefix(data) == plain_prefix:
        try:
            return unpack_plain(data[_PREFIX_SIZE:])
        except unless_interrupt(Exception):  # the general way says what is wrong, if anything is
            pass
    return None


def read(data: Any, reader: HeaderReader) -> Any:
    """Have `reader` make the value. For a `Sketch` without data, `data` may end with the header."""
    try:
        if len(data) >= _PREFIX_SIZE:
            magic, version, length, flags, size = _unpack_prefix(data)
            if version == 2 and magic == b"RLT":
                end = _PREFIX_SIZE + length
                if end > size or length > f.MAX_HEADER or flags > 3:
                    raise malformed("its prefix describes no possible header")
                if size != len(data) or flags & f.HAS_GPU_BUFFERS:
                    _check_length(reader, size, flags)
                reader.end, reader.host_size = size if end == size else end + 63 & -64, size
                return reader.value(memoryview(data)[_PREFIX_SIZE:end], flags)
        return _read_format_1(data, reader)
    except CodecError:
        raise
    except unless_interrupt(Exception) as error:
        blame_reader(error, "decoding the value in this process")


def _check_length(reader: HeaderReader, host_size: int, flags: int) -> None:
    if reader.data is not None:
        has_gpu_section = flags & f.HAS_GPU_BUFFERS and reader.gpu_data is None
        length = len(reader.data)
        if length <= host_size if has_gpu_section else length != host_size:
            raise Damaged(f"the frame has {length} bytes, but its prefix describes {host_size}")


def header_end(data: Any) -> int:
    """How many bytes of a frame a `Sketch` needs. `data` need only be its first eight."""
    if len(data) < format_1.PREFIX.size:
        raise malformed(f"it has only {len(data)} bytes")
    magic, version, length = format_1.PREFIX.unpack_from(data)
    if magic != f.MAGIC:
        raise Damaged("the stored bytes are not an rl_transport frame")
    if version not in (1, f.FORMAT):
        raise CodecError(f"the frame has format {version}; this version reads up to {f.FORMAT}")
    if length > f.MAX_HEADER:
        raise malformed("its prefix describes no possible header")
    return int(length) + (format_1.PREFIX if version == 1 else f.PREFIX).size


def _read_format_1(data: Any, reader: HeaderReader) -> Any:
    """Its prefix has no size, so a first pass works that out."""
    if (end := header_end(data)) > len(data):
        raise Damaged(f"the frame is cut short: its header alone should take {end} bytes")
    tree = format_1.tree_of(bytes(data[format_1.PREFIX.size : end]))
    sizer = Sketch(None)
    reader.end = sizer.end = end + -end % f.SECTION_ALIGNMENT
    sizer.host_size = f.MAX_FRAME
    format_1.value_of(tree, sizer)
    reader.host_size = sizer.end
    if reader.data is not None:
        size = reader.gpu_start + sizer.gpu_end if sizer.gpu_end else sizer.end
        found = len(data)
        if reader.gpu_data is not None:
            found += -found % f.SECTION_ALIGNMENT + len(reader.gpu_data)
        if found != size:
            raise sizer.size_fault(f"it has {found} bytes, but its header describes {size}")
    return format_1.value_of(tree, reader)
