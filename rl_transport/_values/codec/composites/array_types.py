"""Arrays that are not plain bytes of a dtype of NumPy's own, and JAX's arrays."""

import importlib
import sys
from typing import Any

import numpy as np

from rl_transport._values.codec.composites.composite import Composite


def for_dtype(dtype: Any) -> Composite | None:
    if dtype.names:
        return _FIELDS
    if dtype.type.__module__ == "ml_dtypes":
        return _ML_DTYPES
    return {"O": _OBJECTS, "T": _STRINGS}.get(dtype.kind)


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
    kind, bits = vars(importlib.import_module("ml_dtypes")).get(state["dtype"]), state["bits"]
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
    jax = importlib.import_module("jax")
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


_OBJECTS = Composite("numpy.objects", _encode_objects, _decode_objects)
_STRINGS = Composite("numpy.strings", _encode_strings, _decode_strings)
_FIELDS = Composite("numpy.fields", _encode_fields, _decode_fields)
_ML_DTYPES = Composite("ml_dtypes.array", _encode_ml_dtypes, _decode_ml_dtypes)
COMPOSITES = (
    *(_OBJECTS, _STRINGS, _FIELDS, _ML_DTYPES),
    Composite(
        "jax.Array", _encode_jax, _decode_jax, ("jax.Array", "jaxlib.ArrayImpl", "jax.PRNGKeyArray")
    ),
)
