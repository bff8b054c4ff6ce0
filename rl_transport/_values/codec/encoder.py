"""Value to frame. Large buffers are referred to, not copied.

msgpack's C packer goes through the value, and calls back only for what it does not know. If the
value is too large for that, or it goes wrong, the value is walked in Python, which can say where in
it the fault lies.
"""

import sys
from collections import OrderedDict
from typing import Any

import msgpack
import numpy as np
from numpy.lib.format import dtype_to_descr

from rl_transport._base.errors import CodecError, TooLarge
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._base.text import amount
from rl_transport._values.codec import classes, composites, gpu, pickling, registry
from rl_transport._values.codec import frame as f
from rl_transport._values.codec.limits import (
    LONG,
    MOST_WEIGHT,
    NUMBERS,
    SHORT,
    NeedsWalk,
    check_size,
    too_much_plain_data,
    weigh,
)
from rl_transport._values.paths import shown_path

_WEIGHT_OF_A_CALL = 32
_ZEROS = [bytes(count) for count in range(f.SECTION_ALIGNMENT)]
_ARRAY_CODES = {dtype: f.FIRST_ARRAY_CODE + at for at, dtype in enumerate(f.COMMON_DTYPES)}
_SCALAR_CODES = {dtype: f.FIRST_SCALAR_CODE + at for at, dtype in enumerate(f.COMMON_DTYPES)}
_PACK_SHAPE = [shape.pack for shape in f.SHAPES]

_PREFIX_SIZE, _pack_prefix = f.PREFIX.size, f.PREFIX.pack
_Extension, _new, _ndarray = msgpack.ExtType, tuple.__new__, np.ndarray
_TAGS = [_new(_Extension, (f.TAG_CODE, bytes([tag]))) for tag in range(f.INSTANCE + 1)]
_HOLD_VALUES = _TAGS[f.REGISTERED], _TAGS[f.INSTANCE]


class _Refused(Exception):
    """Collects the path to the offending field on its way up."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path: list[Any] = []


class _TooDeep(_Refused):
    """The value is nested past the limit, or contains itself."""


_REASONS_TO_WALK = NeedsWalk, _Refused, ValueError, BufferError, OverflowError, RecursionError

# Making a packer costs more than using it. An encoder whose call has raised is not put back.
_idle: list["Encoder"] = []


def encode(value: Any, allow_pickle: bool = False) -> f.Frame:
    try:
        encoder = _idle.pop()
    except unless_interrupt(IndexError):
        encoder = Encoder()
    parts, size = encoder.host_parts(value, allow_pickle)
    frame = f.Frame(parts, size, [], size)
    if encoder.gpu_tensors or size > LONG:
        encoder.complete(frame)
    _idle.append(encoder)
    return frame


def dumps(value: Any, *, allow_pickle: bool = False) -> bytes:
    """Any value that can travel, in the versioned format in which it does."""
    try:  # as in `encode`, since a frame costs as much as all the rest for a small value
        encoder = _idle.pop()
    except unless_interrupt(IndexError):
        encoder = Encoder()
    parts, size = encoder.host_parts(value, allow_pickle is True)
    if encoder.gpu_tensors or size > LONG:
        parts = [encoder.complete(f.Frame(parts, size, [], size)).to_bytes()]
    _idle.append(encoder)
    return b"".join(parts)


def encode_joined(arrays: list[Any]) -> f.Frame:
    """The concatenation of numeric arrays, or host tensors, of one dtype. Arrays are not copied."""
    if type(arrays[0]) is np.ndarray:
        return encode(_Joined(arrays))
    torch = sys.modules["torch"]
    with torch.no_grad():
        return encode(torch.cat(arrays))


class _Joined(list[Any]):
    """Arrays that are encoded as their concatenation, which is never made in memory."""


class Encoder:
    """Makes the header's nodes, and lists the buffers in the order in which those name them."""

    __slots__ = (
        *("allow_pickle", "gpu_tensors", "has_tags", "open"),
        *("pack", "parts", "size", "weight"),
    )

    def __init__(self) -> None:
        self.allow_pickle = False
        self.weight: int | None = 0
        """Of what the packer has been given. None in a walk, whose value has been measured."""
        self.open: list[int] = []
        """The ids of the objects that a walk is inside."""
        self._renew()

    def _renew(self) -> None:
        self.pack = msgpack.Packer(default=self.node, strict_types=True).pack
        self.parts: list[Any] = []
        self.size = 0
        self.gpu_tensors: list[Any] = []
        self.has_tags = False

    def host_parts(self, value: Any, allow_pickle: bool) -> tuple[list[Any], int]:
        """The frame without its GPU buffers, and the size of that."""
        self.allow_pickle = allow_pickle
        try:
            self.weight = weigh([value], 0)
            # The list uses up a level, since msgpack packs one more than it can unpack.
            header = self.pack([value])[1:]
        except unless_interrupt(*_REASONS_TO_WALK):
            header = b""
        if not 0 < len(header) <= f.MAX_HEADER:
            header = self._walked(value)
        length, flags = len(header), 0
        if self.has_tags:
            self.has_tags = False
            flags = f.HAS_TAGS | f.HAS_GPU_BUFFERS if self.gpu_tensors else f.HAS_TAGS
        size = length + _PREFIX_SIZE
        if not (buffers := self.parts):
            return [_pack_prefix(b"RLT", 2, length, flags, size), header], size
        gap = -size & 63
        size += gap + self.size
        self.parts, self.size = [], 0
        return [_pack_prefix(b"RLT", 2, length, flags, size), header, _ZEROS[gap], *buffers], size

    def _walked(self, value: Any) -> bytes:
        """The header, from walking the value."""
        self._renew()
        self.weight = None
        check_size(value)
        try:
            tree = self._walk(value, 0)
            header: bytes = msgpack.packb(
                tree, default=self.node, strict_types=True, unicode_errors="surrogatepass"
            )
        except _Refused as refusal:
            where = shown_path(refusal.path)
            raise CodecError(f"cannot send {where}: {refusal.reason}") from refusal.__cause__
        if len(header) > f.MAX_HEADER:
            raise too_much_plain_data()
        return header

    def complete(self, frame: f.Frame) -> f.Frame:
        """Add the GPU buffers, and check the limit."""
        for tensor in self.gpu_tensors:
            frame.size += -frame.size % f.SECTION_ALIGNMENT
            frame.gpu_parts.append((frame.size, tensor))
            frame.size += len(tensor)
        if frame.size > f.MAX_FRAME:
            raise TooLarge(f"the value {_too_large(frame.size).reason.removeprefix('it ')}")
        self.gpu_tensors = []
        if len(frame.parts[1]) > 2**20:  # a packer never shrinks its buffer
            self._renew()
        return frame

    def _walk(self, value: Any, depth: int) -> Any:
        """A tree that msgpack packs faithfully, and for which it needs no more buffers."""
        kind = type(value)
        if kind is str and len(value) > SHORT:
            return self._tag(f.TEXT, self._add(value.encode("utf-8", "surrogatepass")))
        if kind is bytes and len(value) > SHORT:
            return self._tag(f.BYTES, self._add(value))
        if kind in NUMBERS or kind in (str, bytes, _Extension):
            return value
        if kind is msgpack.Timestamp and -(2**63) <= value.seconds < 2**63:
            return value
        is_container = kind in (dict, list, tuple, OrderedDict)
        node = value if is_container else self.node(value)
        if not is_container and (type(node) is not list or node[0] not in _HOLD_VALUES):
            return node
        if depth >= f.MAX_DEPTH:
            raise _TooDeep(f"it is nested more than {f.MAX_DEPTH} deep, or contains itself")
        if not is_container:
            return self._walk_parts(value, node, depth)
        if kind is list and NUMBERS.issuperset(map(type, value)):
            return value
        children, label = [], None
        try:
            for label, child in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(value, dict):
                    children.append(self._walk(label, depth + 1))
                children.append(self._walk(child, depth + 1))
        except _Refused as refusal:
            refusal.path.insert(0, label)
            raise
        if kind is list:
            return children
        tag = f.TUPLE if kind is tuple else f.DICT if kind is dict else f.ORDERED_DICT
        return self._tag(tag, *children)

    def _walk_parts(self, value: Any, node: list[Any], depth: int) -> Any:
        parts, size, gpu_tensors = len(self.parts), self.size, len(self.gpu_tensors)
        if self.allow_pickle and id(value) in self.open:
            raise _TooDeep("it contains itself")
        self.open.append(id(value))
        try:
            return [node[0], *(self._walk(part, depth + 1) for part in node[1:])]
        except _TooDeep:
            # A pickle can hold objects that refer to each other, if it holds all of them.
            if not self.allow_pickle or len(self.open) > 1 or type(value) in registry.by_type:
                raise
            del self.parts[parts:], self.gpu_tensors[gpu_tensors:]
            self.size = size
            return self._pickled(value, "an object that contains itself")
        finally:
            self.open.pop()

    def node(self, value: Any) -> Any:
        """What stands in the header for a value that msgpack does not know."""
        kind = type(value)
        if kind is _ndarray:
            code, size, shape = _ARRAY_CODES.get(value.dtype), value.nbytes, value.shape
            if code is None or len(shape) > 8:
                return self._array(value)
            if size < 4096:  # `_add`, without the call. A copy costs less than a view here.
                if gap := -self.size & 15:
                    self.parts.append(_ZEROS[gap])
                self.parts.append(value.tobytes())
                self.size += gap + size
            else:
                self._add(_flat(value))
            return _new(_Extension, (code, _PACK_SHAPE[len(shape)](*shape)))
        if kind is tuple:
            self.has_tags = True
            return [_TAGS[f.TUPLE], *value]
        if isinstance(value, np.generic) and kind not in registry.by_type:
            if code := _SCALAR_CODES.get(value.dtype):
                return _new(_Extension, (code, b"".join((value,))))  # type: ignore[arg-type]
            return self._scalar(value)
        return self._other(value, kind)

    def _other(self, value: Any, kind: type) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and kind in (torch.Tensor, torch.nn.Parameter):
            return self._tensor(value, torch)
        if kind is OrderedDict:
            return self._tag(f.ORDERED_DICT, *[part for pair in value.items() for part in pair])
        if kind is int:
            raw = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            return self._tag(f.BIG_INTEGER, raw)
        if kind is _Joined:
            return self._joined(value)
        if known := registry.by_type.get(kind) or composites.for_type(kind):
            return self._known(known, value)
        form = classes.form_of(kind)
        if form and not (self.allow_pickle and classes.has_own_pickling(kind)):
            return self._instance(form, value)
        if (plain := pickling.in_memory(value)) is not None:
            return self.node(plain)
        if reason := pickling.why_unsendable(kind):
            raise _Refused(reason)
        return self._pickled(value, f"{kind.__module__}.{kind.__qualname__}")

    def _known(self, known: composites.Composite, value: Any) -> Any:
        try:
            node = self._tag(f.REGISTERED, known.name, known.encode(value))
        except unless_interrupt(Exception) as error:
            raise _Refused(f"encoding it as {known.name!r} raised {error!r}") from error
        return self._weighed(node)

    def _instance(self, form: classes.Form, value: Any) -> Any:
        kind: type = type(value)
        if (name := classes.name_of(kind)) is None:
            raise _Refused(
                f"no reader could find the class {kind.__qualname__}, which is defined inside a "
                "function. Define it at the top of a module, or call register_type for it"
            )
        try:
            node = self._tag(f.INSTANCE, name, form.name, *form.split(value), self.allow_pickle)
        except unless_interrupt(Exception) as error:
            raise _Refused(f"reading the fields of {name!r} raised {error!r}") from error
        return self._weighed(node)

    def _tag(self, tag: int, *parts: Any) -> list[Any]:
        self.has_tags = True
        return [_TAGS[tag], *parts]

    def _weighed(self, node: list[Any]) -> list[Any]:
        """For what `weigh` has not seen, since it does not look into other types."""
        if self.weight is not None:
            self.weight = weigh([node], self.weight + _WEIGHT_OF_A_CALL)
        return node

    def _add(self, flat: Any) -> int:
        size = len(flat)
        self.parts += _ZEROS[gap := f.padding(self.size, size)], flat
        self.size += gap + size
        return size

    def _array(self, array: Any) -> Any:
        if (dtype := dtype_description(array.dtype)) is None:
            return self._not_plain(array)
        self._add(_flat(array))
        return self._tag(f.ARRAY, dtype, list(array.shape))

    def _joined(self, arrays: list[Any]) -> Any:
        flats = list(map(_flat, arrays))
        size = sum(map(len, flats))
        self.parts += _ZEROS[gap := f.padding(self.size, size)], *flats
        self.size += gap + size
        first = arrays[0]
        return self._tag(f.ARRAY, first.dtype.str, [sum(map(len, arrays)), *first.shape[1:]])

    def _scalar(self, scalar: Any) -> Any:
        array = np.asarray(scalar)
        if (dtype := dtype_description(array.dtype)) is None:
            return self._not_plain(scalar)
        self._add(array.tobytes())
        return self._tag(f.SCALAR, dtype)

    def _not_plain(self, value: Any) -> Any:
        if known := composites.for_dtype(value.dtype):
            return self._known(known, value)
        return self._pickled(value, f"an array or scalar of dtype {value.dtype}")

    def _tensor(self, tensor: Any, torch: Any) -> Any:
        if tensor.layout is not torch.strided or tensor.is_nested:
            return self._pickled(
                tensor, f"a sparse tensor, or a nested one that is not jagged ({tensor.layout})"
            )
        if tensor.is_quantized or tensor.is_meta:
            return self._pickled(tensor, "a quantized or meta tensor")
        if (size := tensor.numel() * tensor.element_size()) > f.MAX_FRAME:
            raise _too_large(size)
        if self.weight is not None:
            self.weight += size >> 6
            if self.weight > MOST_WEIGHT:
                raise NeedsWalk
        try:
            uuid = gpu.uuid_of(tensor)
        except unless_interrupt(CodecError) as error:
            raise _Refused(f"{error}. Upgrade it, or move the tensor to the CPU") from None
        if size and uuid:
            self.gpu_tensors.append(flat_tensor(tensor))
        elif size:
            self._add(_host_bytes(tensor))
        parts = str(tensor.dtype).removeprefix("torch."), list(tensor.shape), uuid
        if type(tensor) is torch.nn.Parameter:
            return self._tag(f.PARAMETER, *parts, tensor.requires_grad)
        return self._tag(f.TENSOR, *parts)

    def _pickled(self, value: Any, what: str) -> Any:
        if not self.allow_pickle:
            raise _Refused(
                f"{what} is not supported. Convert it, call register_type for it, or connect "
                "with allow_pickle=True on both ends"
            )
        try:
            return self._tag(f.PICKLE, self._add(pickling.dumps(value)))
        except pickling.Unsendable as error:
            raise _Refused(f"inside {what}, {error}") from None
        except unless_interrupt(Exception) as error:
            raise _Refused(f"pickling {what} raised {error!r}") from error


def flat_tensor(tensor: Any) -> Any:
    """Its bytes, as a uint8 tensor on the same device."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(sys.modules["torch"].uint8)


def _host_bytes(tensor: Any) -> Any:
    try:  # NumPy's view costs a fifth of torch's, but it lacks some dtypes and devices.
        return _flat(tensor.numpy())
    except unless_interrupt(TypeError, RuntimeError, ValueError):
        return flat_tensor(tensor).cpu().numpy()


def _flat(array: Any) -> Any:
    if array.nbytes < f.SMALL_BUFFER:
        return array.tobytes()
    if array.nbytes > f.MAX_FRAME:
        raise _too_large(array.nbytes)
    if array.flags.c_contiguous:
        return array.ravel().view(np.uint8)
    return array.flatten().view(np.uint8).data  # our own copy, which Frame.detach passes over


def dtype_description(dtype: Any) -> Any:
    """What names a dtype in a header, or None if its elements are not plain bytes."""
    if not _is_numpys_own(dtype):
        return None
    try:
        return dtype_to_descr(dtype) if dtype.names else dtype.str
    except unless_interrupt(ValueError):  # its fields overlap or are out of order
        return None


def _is_numpys_own(dtype: Any) -> bool:
    if dtype.names:
        return all(_is_numpys_own(dtype[name].base) for name in dtype.names)
    return dtype.kind in "biufcmMSUV" and dtype.isbuiltin != 2


def _too_large(size: int) -> _Refused:
    return _Refused(f"it takes {amount(size)}; the limit is {amount(f.MAX_FRAME)}")
