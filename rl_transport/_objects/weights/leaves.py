"""Taking a value apart into named fields, and those into arrays and tensors."""

import sys
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np

from rl_transport._base.errors import CodecError
from rl_transport._objects.weights import manifest as m
from rl_transport._objects.weights.fill.leaves import is_dense
from rl_transport._objects.weights.shards import is_dtensor
from rl_transport._values.codec import dumps, gpu
from rl_transport._values.codec.encoder import dtype_description
from rl_transport._values.codec.frame import MAX_DEPTH, SMALL_BUFFER
from rl_transport._values.codec.outline import outline_of
from rl_transport._values.paths import shown_path

_DICTS = (dict, OrderedDict)
_LONGEST_OUTLINE = 16 * 2**10


def estimated_size(value: Any) -> int:
    """The bytes of the arrays and tensors in dicts and lists, for less than encoding costs."""
    size, level = 0, [value]
    for _ in range(4):
        below: list[Any] = []
        for each in level:
            if type(each) in _DICTS:
                below += each.values()
            elif type(each) is list and each and type(each[0]) not in (int, float):
                below += each
            elif type(each) is np.ndarray or _is_plain_tensor(each):
                size += each.nbytes
        if not (level := below):
            break
    return size


def _is_plain_tensor(value: Any) -> bool:
    return "torch" in sys.modules and is_dense(value) and not value.is_meta


class Splitter:
    """Lists the fields of a value that is being published."""

    def __init__(self, allow_pickle: bool, takes_shards: bool) -> None:
        self._allow_pickle = allow_pickle
        self._takes_shards = takes_shards

    def fields(self, value: Any) -> Iterator[tuple[m.Field, list[Any]]]:
        """Each field, whose leaves have no boxes yet, and the arrays and tensors of those."""
        if not isinstance(value, Iterator):
            yield from self._below([], value)
            return
        yield from self._below([], {})
        names = set()
        for pair in value:
            if not (isinstance(pair, tuple | list) and len(pair) == 2 and type(pair[0]) is str):
                raise TypeError(
                    "an iterator of weights must yield pairs of a name and a tensor, as "
                    f"named_parameters() does, not a {type(pair).__name__}"
                )
            if pair[0] in names:
                raise ValueError(f"the iterator of weights has yielded {pair[0]!r} twice")
            names.add(pair[0])
            yield from self._below([pair[0]], pair[1])

    def _below(self, keys: list[Any], value: Any) -> Iterator[tuple[m.Field, list[Any]]]:
        is_dict = type(value) in _DICTS and len(keys) < MAX_DEPTH // 2
        try:
            path = dumps(keys, allow_pickle=self._allow_pickle)
            form, outline, parts = (
                (m.DICT, dumps(type(value)()), []) if is_dict else self._of(value)
            )
            field = m.Field(path, form, outline, list(map(_leaf, parts)))
        except CodecError as error:
            where = f"cannot send {shown_path(keys)}"
            error.args = (str(error).replace("cannot send value", where, 1),)
            raise
        yield field, parts
        for key, child in list(value.items()) if is_dict else ():
            yield from self._below([*keys, key], child)

    def _of(self, value: Any) -> tuple[int, bytes, list[Any]]:
        if self._is_leaf(value):
            return m.LEAF, b"", [value]
        outline, parts = outline_of(value, self._is_left_out, self._allow_pickle)
        if len(outline) <= _LONGEST_OUTLINE:
            return m.OUTLINE, outline, parts
        return m.LONG_OUTLINE, b"", [*parts, np.frombuffer(outline, np.uint8)]

    def _is_leaf(self, value: Any) -> bool:
        if type(value) is np.ndarray:
            return dtype_description(value.dtype) is not None and value.ndim < 32
        return _is_plain_tensor(value) or (self._takes_shards and is_dtensor(value))

    def _is_left_out(self, value: Any) -> bool:
        if not self._is_leaf(value):
            return False
        is_on_gpu = type(value) is not np.ndarray and (is_dtensor(value) or gpu.uuid_of(value))
        return bool(is_on_gpu) or value.nbytes >= SMALL_BUFFER


def _leaf(value: Any) -> m.Leaf:
    shape = tuple(value.shape)
    if type(value) is np.ndarray:
        description = dtype_description(value.dtype)
        dtype = description if type(description) is str else dumps(description)
        return m.Leaf(m.ARRAY, dtype, value.itemsize, shape, None, [])
    kind = m.TENSOR
    if isinstance(value, sys.modules["torch"].nn.Parameter):
        kind = m.PARAMETER if value.requires_grad else m.FROZEN_PARAMETER
    uuid = gpu.uuid_of(value.detach().to_local() if is_dtensor(value) else value)
    return m.Leaf(kind, str(value.dtype).removeprefix("torch."), value.itemsize, shape, uuid, [])
