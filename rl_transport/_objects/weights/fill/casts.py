"""Converting between the dtypes of NumPy and torch, and refusing what would change a number."""

import functools
import math
import re
import sys
from typing import Any, NamedTuple

import numpy as np

from rl_transport._objects.weights.fill.misfits import Misfit
from rl_transport._objects.weights.shards import regions_of, slabs
from rl_transport._values.containers import is_tensor

_BOOLEAN, _INTEGER, _REAL, _COMPLEX = range(4)
_SMALL_FLOAT = re.compile(r"float[1-8]_")


class _Numbers(NamedTuple):
    """What a dtype can hold."""

    kind: int
    lowest: float
    highest: float


@functools.cache
def _numbers_of(dtype: Any) -> _Numbers | None:
    """None if its elements are not numbers."""
    if isinstance(dtype, np.dtype):
        is_foreign = dtype.type.__module__ == "ml_dtypes"
        library: Any = sys.modules["ml_dtypes"] if is_foreign else np
        letter = ("i" if "int" in dtype.name else "f") if is_foreign else dtype.kind
        kind = {"b": _BOOLEAN, "i": _INTEGER, "u": _INTEGER, "f": _REAL, "c": _COMPLEX}.get(letter)
    else:
        library = sys.modules["torch"]
        kind = _COMPLEX if dtype.is_complex else _REAL if dtype.is_floating_point else _INTEGER
        kind = _BOOLEAN if dtype == library.bool else kind
    if kind is None:
        return None
    if kind == _BOOLEAN:
        return _Numbers(kind, 0, 1)
    if kind == _INTEGER:
        return _Numbers(kind, int(library.iinfo(dtype).min), int(library.iinfo(dtype).max))
    return _Numbers(kind, float(library.finfo(dtype).min), float(library.finfo(dtype).max))


def _name_of(dtype: Any) -> str:
    """torch and ml_dtypes agree on these."""
    return str(dtype).removeprefix("torch.")


def check_small_floats(path: str, wanted: Any, given: Any) -> None:
    """A float of 8 bits or fewer is a code, which means nothing without a scale kept elsewhere."""
    ours, theirs = _name_of(wanted), _name_of(given)
    if ours != theirs and (_SMALL_FLOAT.match(ours) or _SMALL_FLOAT.match(theirs)):
        raise Misfit(
            f"{path} has dtype {wanted}; the weights there have {given}. A float of 8 bits or "
            "fewer is never cast, since that would ignore its scale. Publish the weights in the "
            "form in which the target keeps them"
        )


def check_unscaled(path: str, wanted: Any, given: Any) -> None:
    """For a fill that may skip some of the weights, and with them the scales of others."""
    if _name_of(given) in ("int8", "uint8", "int4", "uint4") and "float" in _name_of(wanted):
        raise Misfit(
            f"{path} has dtype {wanted}; the weights there have {given}. Where names are "
            "skipped, such integers are never cast to floats, since that could ignore their scale. "
            "Publish the weights in the form in which the target keeps them"
        )


def check_cast(path: str, wanted: Any, source: Any) -> None:
    """The numbers in `source` are only looked at if they might not fit the dtype `wanted`."""
    given = source.dtype
    if type(wanted) is type(given) and wanted == given:
        return
    check_small_floats(path, wanted, given)
    ours, theirs = _numbers_of(wanted), _numbers_of(given)
    if ours is None or theirs is None or theirs.kind > ours.kind:
        are_arrays = isinstance(wanted, np.dtype) and isinstance(given, np.dtype)
        if not (are_arrays and np.can_cast(given, wanted, "safe")):
            raise Misfit(f"{path} has dtype {wanted}; the weights there have {given}")
    elif theirs.lowest < ours.lowest or theirs.highest > ours.highest:
        for region in regions_of(source):
            for _, slab in slabs(region):
                for number in _extremes(slab):
                    if not ours.lowest <= number <= ours.highest:
                        raise Misfit(
                            f"{path} has dtype {wanted}, which cannot hold the {number} in the "
                            "weights there"
                        )


def _extremes(slab: Any) -> list[Any]:
    """The lowest and the highest of its finite numbers."""
    if is_tensor(slab) and slab.is_floating_point():
        extremes = [bound.item() for bound in slab.detach().aminmax()]
        if all(map(math.isfinite, extremes)):
            return extremes
    array = _widened(as_array(slab))
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag])
    extremes = [array.min().item(), array.max().item()]
    if all(map(math.isfinite, extremes)):
        return extremes
    numbers = array[np.isfinite(array)]
    return [numbers.min().item(), numbers.max().item()] if numbers.size else []


def _widened(array: Any) -> Any:
    """The same numbers in one of NumPy's own dtypes."""
    if array.dtype.type.__module__ != "ml_dtypes":
        return array
    return array.astype(np.int8 if "int" in array.dtype.name else np.float32)


def as_array(elements: Any) -> Any:
    """The same numbers in NumPy. That widens the floats which only torch has."""
    if not is_tensor(elements):
        return elements
    tensor, torch = elements.detach().to("cpu"), sys.modules["torch"]
    if tensor.is_floating_point() and tensor.element_size() < 4 and tensor.dtype != torch.float16:
        tensor = tensor.float()
    return tensor.resolve_conj().resolve_neg().numpy()


def as_tensor(elements: Any) -> Any:
    if is_tensor(elements):
        return elements.detach()
    # This is a copy, since torch takes no array that is read-only or in another byte order.
    array = _widened(elements)
    return sys.modules["torch"].from_numpy(
        np.array(array, array.dtype.newbyteorder("="), order="C")
    )
