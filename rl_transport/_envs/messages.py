"""What a pool asks of one server in one round trip, and what it gets back.

Values of one kind travel as one array. The codec then has little to walk, and meets the same header
in step after step, for which it has a plan ready.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

RESET, STEP, CALL = range(3)

_AS_THEY_ARE, _PYTHON_NUMBERS, _ROWS, _EMPTY_DICTS = range(4)
_STACKED_BYTES = 4096  # stacking larger arrays would cost more than it saves


@dataclass(slots=True, eq=False)
class Request:
    id: int
    kind: int
    argument: Any
    """A step's action, a reset's keywords, or a call's name, arguments and keywords."""


def pack_requests(requests: Sequence[Request]) -> Any:
    heads = np.array([(request.id, request.kind) for request in requests], np.int32)
    actions = [request.argument for request in requests if request.kind == STEP]
    return heads, _pack(actions), [request.argument for request in requests if request.kind != STEP]


def unpack_requests(message: Any) -> list[Request]:
    heads, packed, rest = message
    actions, others = iter(_unpack(*packed)), iter(rest)
    return [
        Request(number, kind, next(actions if kind == STEP else others))
        for number, kind in heads.tolist()
    ]


def pack_replies(results: Sequence[tuple[Any, ...]], failures: Mapping[int, str]) -> Any:
    """`results` has a row for each request, in order, whose environment is not in `failures`."""
    return [_pack(column) for column in zip(*results, strict=True)], failures


def unpack_replies(message: Any) -> tuple[list[tuple[Any, ...]], dict[int, str]]:
    columns, failures = message
    return list(zip(*[_unpack(*column) for column in columns], strict=True)), failures


def _pack(values: Sequence[Any]) -> tuple[int, Any]:
    kinds = set(map(type, values))
    if len(kinds) == 1:
        (kind,), first = kinds, values[0]
        if kind is float or kind is bool:
            return _PYTHON_NUMBERS, np.array(values, kind)
        if kind is dict and not any(values):
            return _EMPTY_DICTS, len(values)
        if (
            (kind is np.ndarray and first.ndim and first.nbytes <= _STACKED_BYTES)
            or (isinstance(first, np.generic) and kind is first.dtype.type)
        ) and first.dtype.kind in "biufc":
            shape, dtype = first.shape, first.dtype
            if all(value.shape == shape and value.dtype == dtype for value in values):
                return _ROWS, np.array(values, dtype)
    return _AS_THEY_ARE, list(values)


def _unpack(form: int, packed: Any) -> list[Any]:
    if form == _EMPTY_DICTS:
        return [{} for _ in range(packed)]
    return list(packed.tolist() if form == _PYTHON_NUMBERS else packed)
