"""Types of Python and of other libraries, which travel like types that are always registered.

They are recognised by the names of their classes, so no library is imported until a value needs it.
"""

import functools
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from rl_transport._base.errors import CodecError

MAX_COLLISIONS = 1000
_PLAIN = (bool, int, float, str, bytes)
# A frame may name only these, since the reader will call a defaultdict's factory.
_FACTORIES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(bool, int, float, complex, str, bytes, tuple, list, set, frozenset, dict),
        *(Counter, OrderedDict, defaultdict, deque),
    )
}


class Composite(NamedTuple):
    """A type that travels as simpler values: a library's, or one that a user has registered."""

    name: str
    """Frames hold it. Without `bases`, it is also the short name of the one class that is meant."""
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]
    bases: tuple[str, ...] = ()
    """The short names of classes that are meant together with all their subclasses."""


def short_name(kind: Any) -> str:
    """The package and the name of a class. Libraries move classes between their own modules."""
    return f"{str(kind.__module__).partition('.')[0]}.{kind.__qualname__}"


@functools.lru_cache(maxsize=1024)
def for_type(kind: Any) -> Composite | None:
    names = list(map(short_name, kind.__mro__))
    return _exact.get(names[0]) or next(filter(None, map(_by_base.get, names)), None)


def for_dtype(dtype: Any) -> Composite | None:
    if dtype.names:
        return _FIELDS
    if dtype.type.__module__ == "ml_dtypes":
        return _ML_DTYPES
    return {"O": _OBJECTS, "T": _STRINGS}.get(dtype.kind)


def check_collisions(keys: Collection[Any]) -> None:
    """Keys of one hash take quadratic time to insert."""
    if len(keys) > MAX_COLLISIONS and max(Counter(map(hash, keys)).values()) > MAX_COLLISIONS:
        raise CodecError(f"over {MAX_COLLISIONS} keys of a dict or set have the same hash")


def _set(kind: type) -> Composite:
    def decode(elements: Any) -> Any:
        check_collisions(_only(list, elements))
        return kind(elements)

    return Composite(f"builtins.{kind.__name__}", list, decode)


def _only(kind: type, state: Any) -> Any:
    if type(state) is not kind:
        raise ValueError(f"it holds a {type(state).__name__} in place of a {kind.__name__}")
    return state


def _encode_defaultdict(mapping: Any) -> Any:
    factory = mapping.default_factory
    name = getattr(factory, "__name__", "")
    # Any other factory is left for pickle, or to be refused like any function.
    return {
        "default_factory": name if _FACTORIES.get(name) is factory else factory,
        "items": dict(mapping),
    }


def _decode_defaultdict(state: Any) -> Any:
    factory = state["default_factory"]
    if type(factory) is str:
        factory = _FACTORIES[factory] if factory else None
    return defaultdict(factory, _only(dict, state["items"]))


def _encode_objects(array: Any) -> Any:
    return {"shape": list(array.shape), "flat": array.ravel().tolist()}


def _decode_objects(state: Any) -> Any:
    # np.array would look inside elements that are lists or arrays, and make more axes of them.
    return np.fromiter(flat := state["flat"], object, len(flat)).reshape(state["shape"])


def _encode_strings(array: Any) -> Any:
    options = {
        key: getattr(array.dtype, key)
        for key in ("coerce", "na_object")
        if hasattr(array.dtype, key)
    }
    return {**_encode_objects(array), "options": options}


def _decode_strings(state: Any) -> Any:
    return _decode_objects(state).astype(np.dtypes.StringDType(**state["options"]))


def _encode_fields(value: Any) -> Any:
    array = np.asarray(value)
    fields = {name: array[name] for name in array.dtype.names or ()}
    return {"axes": array.ndim, "is_scalar": isinstance(value, np.generic), "fields": fields}


def _decode_fields(state: Any) -> Any:
    axes, fields = state["axes"], state["fields"]
    (shape,) = {field.shape[:axes] for field in fields.values()}
    array = np.empty(
        shape, [(name, each.dtype, each.shape[axes:]) for name, each in fields.items()]
    )
    for name, field in fields.items():
        array[name] = field
    return array[()] if state["is_scalar"] else array


def _encode_ml_dtypes(value: Any) -> Any:
    bits = np.asarray(value).view(f"u{value.dtype.itemsize}")
    return {"dtype": value.dtype.name, "bits": bits[()] if isinstance(value, np.generic) else bits}


def _decode_ml_dtypes(state: Any) -> Any:
    kind, bits = vars(import_module("ml_dtypes")).get(state["dtype"]), state["bits"]
    if not isinstance(kind, type) or not issubclass(kind, np.generic):
        raise ValueError(f"this version of ml_dtypes has no dtype {state['dtype'][:40]!r}")
    if bits.dtype != f"u{np.dtype(kind).itemsize}":
        raise ValueError("its elements have the wrong size")
    array = np.asarray(bits).view(kind)
    return array[()] if isinstance(bits, np.generic) else array


def _encode_jax(array: Any) -> Any:
    jax = sys.modules["jax"]
    if not (array.is_fully_addressable or array.is_fully_replicated):
        raise ValueError(
            "this process has only some shards of it; send "
            "jax.experimental.multihost_utils.process_allgather(array, tiled=True)"
        )
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return {"generator": str(jax.random.key_impl(array)), "key": jax.random.key_data(array)}
    return {"weak": np.asarray(array)} if array.weak_type else np.asarray(array)


def _decode_jax(state: Any) -> Any:
    jax = import_module("jax")
    if type(state) is dict and "key" in state:
        return jax.random.wrap_key_data(state["key"], impl=state["generator"])
    host = state["weak"] if type(state) is dict else state
    if jax.dtypes.canonicalize_dtype(host.dtype) != host.dtype:
        raise ValueError(f"JAX would cut its {host.dtype} down to 32 bits; set jax_enable_x64")
    # JAX may go on using the memory that it is given, and the frame's may be shared or reused.
    array = jax.device_put(np.array(host))
    if host is state:
        return array
    # A weakly typed array, as from a Python number, leaves the dtype of other operands alone.
    return jax.numpy.full(host.shape, host.dtype.type(0).item()).at[...].set(array)


def _decode_dtype(name: Any) -> Any:
    torch = import_module("torch")
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"torch {torch.__version__} has no dtype {name[:40]!r}")
    return dtype


def _encode_jagged(tensor: Any) -> Any:
    ragged = next(axis for axis, size in enumerate(tensor.shape) if type(size) is not int)
    return tensor.values().detach(), tensor.offsets(), tensor.lengths(), ragged


def _decode_jagged(state: Any) -> Any:
    values, offsets, lengths, ragged = state
    torch = import_module("torch")
    # Torch's kernels trust the offsets, so wrong ones would reach outside the values.
    rows = offsets.diff() if lengths is None else lengths
    starts, size = offsets[:-1], values.shape[ragged - 1]
    if (
        {offsets.dtype, rows.dtype} - {torch.int32, torch.int64}
        or not (ragged >= 1 and offsets.ndim == 1 and len(offsets) and rows.shape == starts.shape)
        or ((starts < 0) | (starts > size) | (rows < 0) | (rows > size - starts)).any()
    ):
        raise ValueError("its rows do not lie within its values")
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, jagged_dim=ragged)


def _layout(collection: Any) -> Any:
    names = collection.names
    return tuple(collection.batch_size), names if any(names) else None


def _encode_tensor_dict(collection: Any) -> Any:
    return dict(collection.items()), *_layout(collection), collection.device is not None


def _decode_tensor_dict(state: Any) -> Any:
    entries, batch_size, names, has_device = state
    torch, tensordict = map(import_module, ("torch", "tensordict"))
    for entry in entries.values():
        if not (isinstance(entry, torch.Tensor) or tensordict.is_tensor_collection(entry)):
            raise ValueError(f"it holds a bare {type(entry).__name__}")
    # The reader has already put the tensors where it wants them.
    devices = (entry.device for entry in entries.values() if entry.device is not None)
    device = next(devices, "cpu") if has_device else None
    return tensordict.TensorDict(entries, batch_size, device=device, names=names)


def _encode_non_tensor(entry: Any) -> Any:
    return entry.data, *_layout(entry)


def _decode_non_tensor(state: Any) -> Any:
    data, batch_size, names = state
    tensordict = import_module("tensordict")
    return tensordict.NonTensorData(data=data, batch_size=batch_size, names=names)


def _lazy_stack(class_name: str) -> Composite:
    def encode(stack: Any) -> Any:
        return list(stack.tensordicts), stack.stack_dim, stack.names[stack.stack_dim]

    def decode(state: Any) -> Any:
        members, axis, name = state
        kind = getattr(import_module("tensordict"), class_name)
        return kind(*members, stack_dim=axis, stack_dim_name=name)

    return Composite(f"tensordict.{class_name}", encode, decode)


def _decode_parameters(state: Any) -> Any:
    kind = import_module("tensordict.nn").TensorDictParams
    return kind(_decode_tensor_dict(state), no_convert=True)


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else type(value) in _PLAIN


def _encode_image(image: Any) -> Any:
    pixels = np.frombuffer(image.tobytes(), np.uint8)  # first, since it loads the rest too
    palette = image.palette
    return {
        "mode": image.mode,
        "size": list(image.size),
        "pixels": pixels,
        "palette": palette and [bytes(image.getpalette(palette.mode)), palette.mode],
        # It says which colour is transparent, but some file formats also keep objects in it.
        "info": {key: value for key, value in image.info.items() if _is_plain(value)},
    }


def _decode_image(state: Any) -> Any:
    """One that was opened from a file arrives as a plain image."""
    (width, height), pixels = state["size"], state["pixels"]
    # PIL makes room for the stated size before it looks at the pixels.
    if max(width * height, width, height) > max(8 * pixels.nbytes, 2**16):
        raise ValueError("it has too few pixels for its size")
    image = import_module("PIL.Image").frombytes(state["mode"], (width, height), pixels)
    if state["palette"]:
        image.putpalette(*state["palette"])
    image.info = dict(state["info"])
    return image


_OBJECTS = Composite("numpy.objects", _encode_objects, _decode_objects)
_STRINGS = Composite("numpy.strings", _encode_strings, _decode_strings)
_FIELDS = Composite("numpy.fields", _encode_fields, _decode_fields)
_ML_DTYPES = Composite("ml_dtypes.array", _encode_ml_dtypes, _decode_ml_dtypes)
_COMPOSITES = (
    _set(set),
    _set(frozenset),
    Composite("builtins.complex", lambda z: [z.real, z.imag], lambda parts: complex(*parts)),
    Composite(
        "collections.deque",
        lambda value: [list(value), value.maxlen],
        lambda state: deque(_only(list, state[0]), state[1]),
    ),
    Composite("collections.Counter", dict, lambda counts: Counter(_only(dict, counts))),
    Composite("collections.defaultdict", _encode_defaultdict, _decode_defaultdict),
    *(_OBJECTS, _STRINGS, _FIELDS, _ML_DTYPES),
    Composite(
        "jax.Array", _encode_jax, _decode_jax, ("jax.Array", "jaxlib.ArrayImpl", "jax.PRNGKeyArray")
    ),
    Composite("torch.Size", list, lambda sizes: import_module("torch").Size(sizes)),
    Composite("torch.dtype", lambda dtype: str(dtype).removeprefix("torch."), _decode_dtype),
    Composite("torch.device", str, lambda name: import_module("torch").device(name)),
    Composite("torch.NestedTensor", _encode_jagged, _decode_jagged),
    Composite("tensordict.TensorDict", _encode_tensor_dict, _decode_tensor_dict),
    # These are views of a file or of another TensorDict. They arrive as plain ones.
    Composite(
        "tensordict.view",
        _encode_tensor_dict,
        _decode_tensor_dict,
        tuple(
            f"tensordict.{name}"
            for name in ("PersistentTensorDict", "_SubTensorDict", "_CustomOpTensorDict")
        ),
    ),
    Composite("tensordict.TensorDictParams", _encode_tensor_dict, _decode_parameters),
    Composite("tensordict.NonTensorData", _encode_non_tensor, _decode_non_tensor),
    _lazy_stack("NonTensorStack"),
    _lazy_stack("LazyStackedTensorDict"),
    Composite("PIL.Image", _encode_image, _decode_image, ("PIL.Image",)),
)

by_name = {composite.name: composite for composite in _COMPOSITES}
_exact = {name: each for name, each in by_name.items() if not each.bases}
_by_base = {base: each for each in by_name.values() for base in each.bases}
