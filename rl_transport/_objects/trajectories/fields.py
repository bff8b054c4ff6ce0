"""One leaf of a step: its dtype, which values fit it, and the wider dtype that others need."""

import importlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rl_transport._base.errors import CodecError, TooLarge
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._base.text import amount
from rl_transport._values.codec import gpu
from rl_transport._values.codec.builder import torch_dtype
from rl_transport._values.codec.encoder import flat_tensor
from rl_transport._values.codec.frame import COMMON_DTYPES, MAX_FRAME, MAX_HEADER
from rl_transport._values.codec.limits import NeedsWalk, check_size, too_much_plain_data, weigh
from rl_transport._values.containers import Path, is_tensor
from rl_transport._values.paths import shown_path

NUMBERS = (bool, int, float, complex, np.generic)
LONG_INTEGERS = ("int64", "uint64")
EXACT_IN_A_FLOAT = 2**53
"""A float64 holds every integer up to this size."""
_BLOCK_BYTES = 64 * 2**10
_MOST_AXES = 32
_NATIVE = {dtype.name for dtype in COMMON_DTYPES}


class Field(NamedTuple):
    """One array or number that every step of a buffer has. It is stored as a column."""

    path: Path
    dtype: str
    """NumPy's name, or that of a float which only torch and ml_dtypes have."""
    item_size: int
    shape: tuple[int, ...]
    is_tensor: bool
    has_huge_integers: bool = False
    """Whether it may hold integers that a float would round. It then never becomes one."""
    original: tuple[str, int] | None = None
    """The dtype and item size that it had at first, if it has been widened."""

    @classmethod
    def of(cls, path: Path, elements: Any, axes: int = 0) -> "Field":
        """For a leaf from `elements_of`, whose first `axes` are not part of a step."""
        name, shape = dtype_name(elements), tuple(elements.shape[axes:])
        is_huge = name in LONG_INTEGERS and _has_huge(np.frombuffer(_bytes(elements), name))
        return cls(path, name, elements.itemsize, shape, is_tensor(elements), is_huge)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.item_size

    @property
    def storage(self) -> np.dtype[Any]:
        """The dtype of its column."""
        return np.dtype(self.dtype if self.is_native else f"u{self.item_size}")

    @property
    def is_native(self) -> bool:
        return self.dtype in _NATIVE

    @property
    def rows_in_a_block(self) -> int:
        """For a frame, which a learner keeps compressed. It is 0 for a small field.

        Widening does not change it, so that all the chunks of a buffer are cut alike.
        """
        dtype, item_size = self.original or (self.dtype, self.item_size)
        size = math.prod(self.shape) * item_size
        if size < (2**10 if "int" in dtype or dtype == "bool" else 2**14):
            return 0
        return 1 if size > _BLOCK_BYTES else max(4, _BLOCK_BYTES // size)

    def shown(self, root: str = "step") -> str:
        return shown_path(self.path, root)

    def typed(self, column: Any, device: Any = None) -> Any:
        """Rows of its column, as what its first writer gave."""
        if self.is_tensor:
            dtype, torch = torch_dtype(self.dtype), importlib.import_module("torch")
            tensor = torch.from_numpy(column).view(dtype)
            return tensor if device is None else gpu.move(tensor, device)
        if self.is_native:
            return column
        return column.view(getattr(importlib.import_module("ml_dtypes"), self.dtype))

    def with_dtype(self, dtype: str, item_size: int) -> "Field":
        original = self.original or (self.dtype, self.item_size)
        return self._replace(
            dtype=dtype,
            item_size=item_size,
            has_huge_integers=False,
            original=None if dtype == original[0] else original,
        )

    def widened_for(self, other: "Field") -> "Field | None":
        """This field with a dtype that holds the values of both exactly, if there is one."""
        is_huge = self.has_huge_integers or other.has_huge_integers
        if self.dtype == other.dtype:
            return self._replace(has_huge_integers=is_huge)
        ours, theirs = _native_dtype(self.dtype), _native_dtype(other.dtype)
        if ours is None or theirs is None:
            return None
        dtype = np.promote_types(ours, theirs)
        if is_huge and dtype.kind in "fc":
            return None
        return self.with_dtype(dtype.name, dtype.itemsize)._replace(has_huge_integers=is_huge)

    def holds(self, other: "Field") -> bool:
        return self.widened_for(other) == self

    def converted(self, column: Any, source: "Field") -> Any:
        """Rows of a field that this one `holds`, as rows of its own column."""
        if source.dtype == self.dtype:
            return column
        numbers = column if source.is_native else _as_native(source.typed(column.copy()))
        return numbers.astype(self.storage)

    def packed(self, value: Any, axes: tuple[int, ...], root: str) -> "bytes | Field":
        """The value's bytes in this dtype or, if that would change it, the field that it needs."""
        elements = elements_of(value, root, self.path)
        if (shape := tuple(elements.shape)) != (wanted := (*axes, *self.shape)):
            raise ValueError(
                f"{self.shown(root)} has the shape {shape}; this buffer needs {wanted}"
            )
        name, data = dtype_name(elements), None
        if name == self.dtype:
            data = _bytes(elements)
        elif name == "float64" and self.storage.kind == "f" and _is_plain(value):
            data = _rounded(elements, self.storage)  # as in NumPy, Python's floats have no width
        elif self.is_native and _native_dtype(name) is not None:
            data = _exactly(_as_native(elements), self.storage)
        if data is not None:
            is_bounded = self.dtype in LONG_INTEGERS and not self.has_huge_integers
            if is_bounded and _has_huge(np.frombuffer(data, self.storage)):
                return self._replace(has_huge_integers=True)
            return data
        if (wider := self.widened_for(Field.of(self.path, elements))) is None:
            raise ValueError(
                f"{self.shown(root)} has dtype {name}, and no dtype holds both its values and "
                f"this buffer's {self.dtype} without rounding"
            )
        return wider


def elements_of(value: Any, root: str, path: Path) -> Any:
    """A leaf as an array or a tensor of numbers."""
    if is_tensor(value):
        if value.layout is importlib.import_module("torch").strided and not value.is_nested:
            return _within_limit(value, value.numel() * value.element_size(), root, path)
    elif isinstance(value, (list, *NUMBERS)) or hasattr(value, "__array__"):
        if isinstance(value, list):
            _check_list(value, root, path)
        try:
            array = np.asarray(value)
        except unless_interrupt(ValueError):
            where = shown_path(path, root)
            raise ValueError(f"{where} is a list whose elements differ in shape") from None
        if array.dtype.name in _NATIVE or array.dtype.type.__module__ == "ml_dtypes":
            return _within_limit(array, array.nbytes, root, path)
    what = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
    raise CodecError(
        f"{shown_path(path, root)} is {what}; a step holds only arrays, tensors and numbers"
    )


def rows_where(value: Any, is_wanted: Any, root: str, path: Path) -> Any:
    """Some rows of a leaf. The others may hold anything, such as Gymnasium's None."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        elements = value
    else:
        elements = elements_of(value, root, path)
    if (shape := tuple(elements.shape))[: is_wanted.ndim] != is_wanted.shape:
        raise ValueError(
            f"{shown_path(path, root)} has the shape {shape}, which must begin with "
            f"{is_wanted.shape}: a row for every environment"
        )
    rows = elements[is_wanted.nonzero()]
    # As a list, Python's floats are rounded to their field like those of a step.
    is_plain = isinstance(value, list) and _is_plain(value)
    return rows.tolist() if is_plain or elements.dtype == object else rows


def _within_limit(elements: Any, size: int, root: str, path: Path) -> Any:
    """A broadcast array is small in memory, whatever the size of its bytes."""
    if size > MAX_FRAME:
        raise TooLarge(
            f"{shown_path(path, root)} has {amount(size)}; the limit is {amount(MAX_FRAME)}"
        )
    return elements


def _check_list(value: list[Any], root: str, path: Path) -> None:
    """NumPy takes the shape from the first elements, and then visits all that this shape has."""
    first: Any = value
    axes, count = 0, 1
    while isinstance(first, Sequence) and not isinstance(first, str) and len(first):
        first, axes, count = first[0], axes + 1, count * len(first)
        if axes > _MOST_AXES:
            raise CodecError(f"{shown_path(path, root)} is nested too deeply, or contains itself")
    try:
        if count > MAX_HEADER:
            raise too_much_plain_data()
        try:
            weigh([value], 0)
        except NeedsWalk:
            check_size(value)
    except (CodecError, TooLarge) as error:
        raise type(error)(f"{shown_path(path, root)}: {error}") from None


def dtype_name(elements: Any) -> str:
    return (
        str(elements.dtype).removeprefix("torch.") if is_tensor(elements) else elements.dtype.name
    )


def _bytes(elements: Any) -> bytes:
    if is_tensor(elements):
        return bytes(flat_tensor(elements).cpu().numpy().tobytes() if elements.numel() else b"")
    return bytes(elements.astype(elements.dtype.newbyteorder("="), copy=False).tobytes())


def _native_dtype(name: str) -> np.dtype[Any] | None:
    """A dtype of NumPy's own that holds the same values. A float32 holds every shorter float."""
    if name in _NATIVE:
        return np.dtype(name)
    return np.dtype(np.float32) if "float" in name else None


def _as_native(elements: Any) -> Any:
    name = dtype_name(elements)
    if not is_tensor(elements):
        return elements.astype(_native_dtype(name), copy=False)
    native = elements if name in _NATIVE else elements.float()
    return np.frombuffer(_bytes(native), _native_dtype(name)).reshape(elements.shape)


def _has_huge(integers: Any) -> bool:
    return max(int(integers.max(initial=0)), -int(integers.min(initial=0))) > EXACT_IN_A_FLOAT


def _is_plain(value: Any) -> bool:
    """Whether it has only Python's own floats, and integers that even a float16 holds exactly."""
    if isinstance(value, list | tuple):
        return set(map(type, value)) == {float} or all(map(_is_plain, value))
    return type(value) is float or (type(value) in (int, bool) and abs(value) <= 2**11)


def _rounded(floats: Any, dtype: np.dtype[Any]) -> bytes | None:
    """Their bytes in a shorter float, or None if one is too large for it."""
    with np.errstate(over="ignore"):
        rounded = floats.astype(dtype)
    return bytes(rounded.tobytes()) if (np.isinf(rounded) == np.isinf(floats)).all() else None


def _exactly(numbers: Any, dtype: np.dtype[Any]) -> bytes | None:
    """Their bytes in another dtype, or None if that would change any of them."""
    # NumPy calls the cast from a long integer to a float safe, although it rounds.
    if np.can_cast(numbers.dtype, dtype) and not (
        numbers.dtype.name in LONG_INTEGERS and _has_huge(numbers)
    ):
        return bytes(numbers.astype(dtype).tobytes())
    if (numbers.dtype.kind == "c") != (dtype.kind == "c"):
        return None
    with np.errstate(all="ignore"):
        converted = numbers.astype(dtype)
        # The first comparison finds an integer that has wrapped, and the second a rounded one.
        is_same = (converted == numbers) & (converted.astype(numbers.dtype) == numbers)
    is_same |= np.isnan(converted) & np.isnan(numbers)
    return bytes(converted.tobytes()) if is_same.all() else None
