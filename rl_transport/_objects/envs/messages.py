"""What a pool asks of one server in one round trip, and what it gets back.

A message is a dict of columns. Values of one kind travel as one array, which is much faster to
encode than many small values. The first letter of a column's key says how it was packed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

RESET, STEP, CALL = range(3)
UNSEEDED = {"seed": None}
"""The argument of a plain reset, which need not travel."""

_AS_THEY_ARE, _PYTHON_NUMBERS, _ROWS, _EMPTY_DICTS = "anre"
_STACKED_BYTES = 4096  # stacking larger arrays would cost more than it saves


@dataclass(slots=True, eq=False)
class Request:
    """One reset, step or call for environment `id`."""

    id: int
    kind: int
    argument: Any
    """A step's action, a reset's keywords, or a call's name, arguments and keywords."""


def pack_requests(requests: Sequence[Request], is_for_vector: bool) -> dict[str, Any]:
    form, actions = _pack([request.argument for request in requests if request.kind == STEP])
    heads = np.array([request.id * 4 + request.kind for request in requests], np.int32)
    others = {r.id: r.argument for r in requests if r.kind != STEP and r.argument is not UNSEEDED}
    message = {form: actions, "heads": heads, "vector": is_for_vector}
    return message | {"others": others} if others else message


def unpack_requests(message: dict[str, Any]) -> tuple[list[Request], bool]:
    """The requests, and whether they come from a vector environment."""
    heads, others = message.pop("heads").tolist(), message.pop("others", {})
    is_for_vector = message.pop("vector", False)
    actions = iter(_unpack(*message.popitem()))
    requests = [
        Request(number, kind, next(actions) if kind == STEP else others.get(number, UNSEEDED))
        for number, kind in [divmod(head, 4) for head in heads]
    ]
    return requests, is_for_vector


def pack_replies(results: Sequence[tuple[Any, ...]], failures: Mapping[int, str]) -> dict[str, Any]:
    """`results` has a row for each request, in order, whose environment is not in `failures`."""
    columns = enumerate(map(_pack, zip(*results, strict=True)))
    message = {f"{form}{place}": packed for place, (form, packed) in columns}
    return message | {"failures": failures} if failures else message


def unpack_replies(message: dict[str, Any]) -> tuple[list[tuple[Any, ...]], dict[int, str]]:
    failures = message.pop("failures", {})
    columns = [_unpack(key[0], packed) for key, packed in message.items()]
    return list(zip(*columns, strict=True)), failures


def _pack(values: Sequence[Any]) -> tuple[str, Any]:
    kinds = set(map(type, values))
    if len(kinds) == 1:
        (kind,), first = kinds, values[0]
        if kind is float or kind is bool:
            return _PYTHON_NUMBERS, np.array(values, kind)
        if kind is dict and not any(values):
            return _EMPTY_DICTS, np.empty((len(values), 0))
        if isinstance(first, np.generic):
            if kind is first.dtype.type and first.dtype.kind in "biufc":
                return _ROWS, np.array(values, kind)
        elif kind is np.ndarray and first.ndim and first.nbytes <= _STACKED_BYTES:
            shape, dtype = first.shape, first.dtype
            if dtype.kind in "biufc" and all(v.shape == shape and v.dtype == dtype for v in values):
                return _ROWS, np.array(values, dtype)
    return _AS_THEY_ARE, list(values)


def _unpack(form: str, packed: Any) -> list[Any]:
    if form == _EMPTY_DICTS:
        return [{} for _ in range(len(packed))]
    if form == _ROWS:  # iterating would end by raising an IndexError, which is slow
        return [packed[row] for row in range(len(packed))]
    return packed.tolist() if form == _PYTHON_NUMBERS else packed  # type: ignore[no-any-return]
