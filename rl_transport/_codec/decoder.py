"""Frame to value. A header is checked whole and turned into a plan before any view is made."""

import functools
import math
import pickle
import re
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any, TypeAlias

import msgpack
import numpy as np
from numpy.lib.format import descr_to_dtype

from rl_transport._codec import composites, gpu, registry
from rl_transport._codec import frame as f
from rl_transport._errors import CodecError, Damaged, Unplaced

_CACHED_HEADER = 64 * 2**10
_SPLIT_ABOVE = 2**20
_SCALARS = {type(None), bool, int, float, str, bytes}
_DTYPE = re.compile(r"[<>|][biufcmMSUV]\d{1,9}(\[(?!0)\w{1,12}\])?")
_MAX_COLLISIONS = 1000


class _Source:
    """The bytes of one frame, and how its reader wants them."""

    __slots__ = ("allow_pickle", "data", "device", "gpu_data", "shared")

    def __init__(
        self, data: Any, shared: bool, allow_pickle: bool, device: Any, gpu_data: Any
    ) -> None:
        self.data = data
        self.shared = shared
        self.allow_pickle = allow_pickle
        self.device = device
        self.gpu_data = gpu_data


_Builder: TypeAlias = Callable[[_Source], Any]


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
    tensor that starts at the first aligned offset after it.
    """
    try:
        magic, version, length = f.PREFIX.unpack_from(memoryview(data))  # type: ignore[arg-type]
        if magic != f.MAGIC:
            raise Damaged("the stored bytes are not an rl_transport frame")
        if version != f.FORMAT:
            raise CodecError(f"the frame has format {version}; this version reads {f.FORMAT}")
        if length > min(len(data) - f.PREFIX.size, f.MAX_HEADER):
            raise Damaged(f"the frame is cut short: its header alone should take {length} bytes")
        header = bytes(data[f.PREFIX.size : f.PREFIX.size + length])
        plan = _cached_plan(header) if length <= _CACHED_HEADER else _Plan(header)
        size = len(data)
        if gpu_data is not None:
            size += -size % f.SECTION_ALIGNMENT + len(gpu_data)
        if size != plan.size:
            raise Damaged(f"the frame has {size} bytes, but its header describes {plan.size}")
        return plan.build(_Source(data, shared, allow_pickle, device, gpu_data))
    except (CodecError, MemoryError):
        raise
    except Exception as error:  # whatever a malformed header trips in msgpack, NumPy or a plan
        raise Damaged(f"the frame is malformed: {str(error)[:200] or repr(error)}") from None


class _Plan:
    """A checked header. Buffers follow each other in tree order, so none can overlap."""

    def __init__(self, header: bytes) -> None:
        self._end = f.PREFIX.size + len(header)
        self._end += -self._end % f.SECTION_ALIGNMENT
        self._gpu_end = 0
        self._copied = 0
        self._views: dict[_Builder, tuple[Any, Any, int]] = {}
        # msgpack makes room for each array's stated length at once. Skipping allocates nothing,
        # and proves that the elements are there.
        scanner = msgpack.Unpacker(max_buffer_size=len(header))
        scanner.feed(header)
        scanner.skip()
        tree = msgpack.unpackb(
            header, use_list=False, unicode_errors="surrogatepass", max_map_len=0, max_ext_len=0
        )
        self.build = self._node(tree, 0)
        self._gpu_start = self._end + -self._end % f.SECTION_ALIGNMENT
        self.size = self._gpu_start + self._gpu_end if self._gpu_end else self._end

    def _node(self, node: Any, depth: int) -> _Builder:
        if type(node) in _SCALARS:
            return lambda source: node
        if type(node) is not tuple or type(node[0]) is not int or node[0] not in _NODES:
            raise ValueError("its header has a node of no known kind")
        if depth > f.MAX_DEPTH:
            raise ValueError(f"it is nested more than {f.MAX_DEPTH} deep")
        return _NODES[node[0]](self, depth + 1, *node[1:])

    def _nodes(self, nodes: Any, depth: int) -> list[_Builder]:
        if type(nodes) is not tuple:
            raise ValueError("a container has no list of children")
        return [self._node(node, depth) for node in nodes]

    def _claim(self, size: Any) -> slice:
        if type(size) is not int or not 0 <= size <= f.MAX_FRAME:
            raise ValueError("a buffer has an impossible size")
        start = self._end + f.padding(self._end, size)
        self._end = start + size
        return slice(start, self._end)

    def sequence(self, depth: int, children: Any, *, kind: type) -> _Builder:
        builders = self._nodes(children, depth)
        return lambda source: kind([build(source) for build in builders])

    def plain_list(self, depth: int, values: Any) -> _Builder:
        if type(values) is not tuple or not set(map(type, values)) <= _SCALARS:
            raise ValueError("a list of numbers holds something else")
        return lambda source: list(values)

    def mapping(self, depth: int, keys: Any, values: Any, *, kind: type) -> _Builder:
        key_builders = self._nodes(keys, depth)
        builders = self._nodes(values, depth)
        if kind is dict and set(map(type, keys)) <= _SCALARS:
            plain = list(zip(keys, builders, strict=True))
            views = [(key, *self._views[build]) for key, build in plain if build in self._views]

            def build_plain(source: _Source) -> Any:
                if len(views) < len(plain) or source.shared or self.size > _SPLIT_ABOVE:
                    return {key: build(source) for key, build in plain}
                data, array = source.data, np.ndarray
                return {key: array(shape, dtype, data, at) for key, shape, dtype, at in views}

            return build_plain
        pairs = list(zip(key_builders, builders, strict=True))

        def build(source: _Source) -> Any:
            entries = [(key(source), value(source)) for key, value in pairs]
            if len(entries) > _MAX_COLLISIONS:  # keys of one hash take quadratic time to insert
                hashes = Counter(hash(key) for key, _ in entries)
                if max(hashes.values()) > _MAX_COLLISIONS:
                    raise ValueError(f"over {_MAX_COLLISIONS} keys of a dict have the same hash")
            return kind(entries)

        return build

    def _dtype(self, node: Any, depth: int) -> Any:
        if type(node) is str and _DTYPE.fullmatch(node):
            return np.dtype(node)
        description = self._node(node, depth - 1)(_Source(b"", False, False, None, None))
        if type(description) is not list or not _is_plain(description):
            raise ValueError("an array has no valid dtype")
        return descr_to_dtype(description)

    def array(self, depth: int, dtype_node: Any, shape: Any) -> _Builder:
        dtype = self._dtype(dtype_node, depth)
        size = _count(shape) * dtype.itemsize
        start = self._claim(size).start
        # Someone who keeps only the rewards should not thereby keep the pixels.
        small = 0 < size <= 64 * 2**10 and self._copied < 4 * 2**20
        self._copied += size * small

        def build(source: _Source) -> Any:
            array: Any = np.ndarray(shape, dtype, source.data, start)
            if source.shared:
                array.flags.writeable = False
            elif small and self.size > _SPLIT_ABOVE:
                if dtype.names:  # as bytes, for a field can have countless empty elements
                    flat = np.ndarray(size, np.uint8, source.data, start)
                    return np.ndarray(shape, dtype, flat.copy())
                return array.copy()
            return array

        self._views[build] = shape, dtype, start
        return build

    def scalar(self, depth: int, dtype_node: Any, raw: Any) -> _Builder:
        dtype = self._dtype(dtype_node, depth)
        if type(raw) is not bytes or len(raw) != dtype.itemsize:
            raise ValueError("a scalar has the wrong number of bytes")
        if dtype.kind == "U":  # NumPy crashes on code points that do not exist
            raw.decode("utf-32-be" if dtype.str[0] == ">" else "utf-32-le", "surrogatepass")
        return lambda source: np.ndarray((), dtype, bytearray(raw))[()]

    def tensor(self, depth: int, name: Any, shape: Any, uuid: Any) -> _Builder:
        torch = _import_torch()
        dtype = vars(torch).get(name)
        if not isinstance(dtype, torch.dtype) or name.startswith("q"):
            raise CodecError(f"torch {torch.__version__} has no dtype {str(name)[:40]!r}")
        size = _count(shape) * dtype.itemsize
        start = 0
        if size and uuid is None:
            start = self._claim(size).start
        elif size:
            start = self._gpu_end + -self._gpu_end % f.SECTION_ALIGNMENT
            self._gpu_end = start + size

        def build(source: _Source) -> Any:
            if not size:
                tensor = torch.empty(shape, dtype=dtype, device="cpu")
            elif uuid is not None and source.gpu_data is not None:
                tensor = source.gpu_data[start : start + size].view(dtype).reshape(shape)
            else:
                offset = start if uuid is None else self._gpu_start + start
                flat = torch.from_numpy(np.ndarray(size, np.uint8, source.data, offset))
                tensor = flat.view(dtype).reshape(shape)
            device = source.device
            if device is None and uuid is not None:
                device = gpu.visible().get(uuid, "cpu")
            try:
                return tensor if device is None else gpu.move(tensor, device)
            except (RuntimeError, AssertionError) as error:
                raise Unplaced(f"cannot put a tensor on {device}: {error}") from error

        return build

    def parameter(self, depth: int, tensor: Any, requires_grad: Any) -> _Builder:
        build = self._node(tensor, depth - 1)
        return lambda source: _import_torch().nn.Parameter(build(source), requires_grad)

    def raw(self, depth: int, size: Any) -> _Builder:
        span = self._claim(size)
        return lambda source: bytes(memoryview(source.data)[span])

    def text(self, depth: int, size: Any) -> _Builder:
        span = self._claim(size)
        return lambda source: str(memoryview(source.data)[span], "utf-8", "surrogatepass")

    def big_integer(self, depth: int, raw: Any) -> _Builder:
        value = int.from_bytes(raw, "little", signed=True)
        return lambda source: value

    def registered(self, depth: int, name: Any, state: Any) -> _Builder:
        if type(name) is not str:
            raise ValueError("a registered type has no name")
        build_state = self._node(state, depth)
        shown = repr(name[:200])

        def build(source: _Source) -> Any:
            known = registry.by_name.get(name) or composites.by_name.get(name)
            if known is None:
                raise CodecError(f"the value holds a {shown}; call register_type for it here too")
            fields = build_state(source)
            try:
                return known.decode(fields)
            except Exception as error:
                raise CodecError(f"decoding a {shown} raised {repr(error)[:2000]}") from error

        return build

    def pickled(self, depth: int, size: Any) -> _Builder:
        span = self._claim(size)

        def build(source: _Source) -> Any:
            if not source.allow_pickle:
                raise CodecError(
                    "the value holds a pickle, which can run code; connect with "
                    "allow_pickle=True if you trust every writer on this server"
                )
            try:
                return pickle.loads(memoryview(source.data)[span])
            except Exception as error:
                raise CodecError(f"unpickling raised {error!r}") from error

        return build


_NODES: dict[int, Callable[..., _Builder]] = {
    f.LIST: functools.partial(_Plan.sequence, kind=list),
    f.TUPLE: functools.partial(_Plan.sequence, kind=tuple),
    f.DICT: functools.partial(_Plan.mapping, kind=dict),
    f.ORDERED_DICT: functools.partial(_Plan.mapping, kind=OrderedDict),
    f.PLAIN_LIST: _Plan.plain_list,
    f.ARRAY: _Plan.array,
    f.SCALAR: _Plan.scalar,
    f.TENSOR: _Plan.tensor,
    f.PARAMETER: _Plan.parameter,
    f.BYTES: _Plan.raw,
    f.TEXT: _Plan.text,
    f.BIG_INTEGER: _Plan.big_integer,
    f.REGISTERED: _Plan.registered,
    f.PICKLE: _Plan.pickled,
}

# A worker sends the same layout again and again.
_cached_plan = functools.lru_cache(maxsize=64)(_Plan)


def _is_plain(description: Any) -> bool:
    """Whether a dtype has only the spellings that a writer uses. Some others crash NumPy."""
    if type(description) is list:
        return all(
            type(field) is tuple and _is_plain(field[1]) and all(map(_is_shape, field[2:]))
            for field in description
        )
    if type(description) is tuple:  # an element type and a shape
        return _is_plain(description[0]) and _is_shape(description[1])
    return type(description) is str and _DTYPE.fullmatch(description) is not None


def _is_shape(shape: Any) -> bool:
    return (
        type(shape) is tuple
        and len(shape) <= 64
        and all(type(length) is int and length >= 0 for length in shape)
    )


def _count(shape: Any) -> int:
    if not _is_shape(shape):
        raise ValueError("an array has no valid shape")
    return int(math.prod(shape))


def _import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise CodecError("the value holds torch tensors, and torch is not installed") from None
    return torch
