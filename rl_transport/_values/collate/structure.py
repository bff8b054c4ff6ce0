"""Going through the containers of several values at once."""

import dataclasses
import graphlib
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rl_transport._values.containers import (
    Path,
    fields_of,
    is_non_tensor,
    is_uneven,
    rebuild,
    tensor_dict_in,
)
from rl_transport._values.paths import shown_path

Join = Callable[[Sequence[Any], Path], Any]


def contains_itself(path: Path) -> ValueError:
    return ValueError(f"{shown_path(path)} contains itself, so no array can be made of it")


def zip_leaves(
    values: Sequence[Any], join: Join, path: Path = (), above: tuple[int, ...] = ()
) -> Any:
    """The structure that the values share, with `join` applied to each set of matching leaves.

    Where they do not share it, `join` gets what each value has there, or None if it has nothing.
    """
    if not values:
        raise ValueError("there are no values to put together")
    like = values[0]
    if fields_of(like) is None:
        return join(values, path)
    rows = [fields for value in values if (fields := fields_of(value)) is not None]
    if len(rows) < len(values):
        return join(values, path)
    orders = set(map(tuple, rows))
    if len(set(map(frozenset, orders))) > 1 and not _may_lack_fields(values):
        return join(values, path)
    if id(like) in above:
        raise contains_itself(path[: above.index(id(like))])
    above = (*above, id(like))
    columns = {
        name: zip_leaves([row.get(name) for row in rows], join, (*path, name), above)
        for name in _common_order(orders)
    }
    if (entries := tensor_dict_in(like)) is None:
        return rebuild(like, columns)
    if is_uneven(entries):
        return rebuild(like, columns, [len(values)])
    size = _batch_size(entries, columns, len(values))
    return rebuild(like, {name: _entry(column, size) for name, column in columns.items()}, size)


def _may_lack_fields(values: Sequence[Any]) -> bool:
    if any(is_uneven(tensor_dict_in(value)) for value in values):
        return False
    if dataclasses.is_dataclass(values[0]) and len(set(map(type, values))) == 1:
        return True
    return all(isinstance(each, Mapping) or tensor_dict_in(each) is not None for each in values)


def _common_order(orders: set[tuple[Any, ...]]) -> Sequence[Any]:
    """The order of keys that agrees with every row, or else a sorted one.

    It must not depend on which row comes first, since a model may join the fields by position.
    """
    if len(orders) == 1:
        return next(iter(orders))
    graph: graphlib.TopologicalSorter[Any] = graphlib.TopologicalSorter()
    for order in orders:
        for key in order:
            graph.add(key)
        for earlier, later in itertools.pairwise(order):
            graph.add(later, earlier)
    try:
        graph.prepare()
    except graphlib.CycleError:
        return sorted(set().union(*orders), key=_sort_key)
    keys: list[Any] = []
    while ready := graph.get_ready():
        keys += sorted(ready, key=_sort_key)
        graph.done(*ready)
    return keys


def _sort_key(key: Any) -> tuple[int, Any]:
    if isinstance(key, int | float):
        return 0, key
    return (1, key) if isinstance(key, str) else (2, repr(key))


def _batch_size(like: Any, columns: dict[Any, Any], count: int) -> tuple[int, ...]:
    """One axis more than the rows have, as far as the columns agree on those axes."""
    shapes = [tuple(column.shape) for column in columns.values() if hasattr(column, "shape")]
    shapes = shapes or [(count, *like.batch_size)]
    for column in columns.values():
        if isinstance(column, list):
            shapes.append((count, *shapes[0][1:]))
            shapes += [(count, *cell.batch_size) for cell in column if _is_stack(cell)]
    axes = itertools.islice(zip(*shapes, strict=False), like.batch_dims + 1)
    return tuple(each[0] for each in itertools.takewhile(lambda each: len(set(each)) == 1, axes))


def _is_stack(cell: Any) -> bool:
    return isinstance(cell, sys.modules["tensordict"].NonTensorStack)


def _entry(column: Any, size: tuple[int, ...]) -> Any:
    """A TensorDict would turn a list of numbers into a tensor, and cannot index any other list."""
    if not isinstance(column, list):
        return column
    tensordict = sys.modules["tensordict"]
    if not size:
        return tensordict.NonTensorData(list(map(_data, column)))
    return tensordict.NonTensorStack(
        *(
            cell
            if _is_stack(cell) and cell.batch_size == size[1:]
            else tensordict.NonTensorData(_data(cell), batch_size=size[1:])
            for cell in column
        )
    )


def _data(cell: Any) -> Any:
    if _is_stack(cell):
        return cell.tolist()
    return cell.data if is_non_tensor(cell) else cell
