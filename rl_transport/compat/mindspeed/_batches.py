"""The host's padded batch, to and from lists of cells."""

from collections.abc import Iterable
from typing import Any

import rl_transport as rt

Cells = dict[str, list[Any]]
"""For each column, one cell per row."""

LENGTHS = "original_length"
FILLER = -2


def to_cells(batch: Any, *, unpad: bool = True) -> Cells:
    """Split a batch into rows, and cut those of a padded one back to their lengths."""
    import torch

    if not hasattr(batch, "keys"):
        raise TypeError(f"data_dict must map columns to rows, not be a {type(batch).__name__}")
    columns = {key: batch[key] for key in batch.keys()}  # noqa: SIM118  (a TensorDict has no rows)
    lengths = columns.pop(LENGTHS, None)
    cells = {name: _rows(name, rows) for name, rows in columns.items() if rows is not None}
    if unpad and lengths is not None:
        tensors = [rows for rows in cells.values() if not _is_text(rows)]
        lengths = torch.as_tensor(lengths).flatten().tolist()
        if len(lengths) != (needed := sum(map(len, tensors))):
            raise ValueError(f"{LENGTHS} has {len(lengths)} entries for {needed} cells")
        remaining = iter(lengths)
        for rows in tensors:
            rows[:] = [row[: next(remaining)] for row in rows]
    return cells


def to_padded(cells: Cells) -> Any:
    """A TensorDict of padded columns, then their rows' lengths, then any columns of text."""
    import torch
    from tensordict import TensorDict  # type: ignore[import-untyped, unused-ignore]

    columns, lengths = {}, []
    for name, rows in cells.items():
        if not _is_text(rows):
            dtype = rows[0].dtype
            for other in {row.dtype for row in rows} - {dtype}:
                dtype = torch.promote_types(dtype, other)
            columns[name], counts = rt.collate([_as_row(row).to(dtype) for row in rows])
            lengths += counts.tolist()
    columns[LENGTHS] = torch.tensor(lengths, dtype=torch.int64)
    batch = TensorDict(columns, batch_size=[])
    for name, rows in cells.items():
        if _is_text(rows):
            batch.set_non_tensor(name, rows)
    return batch


def with_fillers(cells: Cells, indexes: list[int], dp_size: int) -> tuple[Cells, list[int]]:
    """Repeat the last row until the rows divide among `dp_size` ranks."""
    extra = -len(indexes) % dp_size
    filled = {name: rows + rows[-1:] * extra for name, rows in cells.items()}
    return filled, indexes + [FILLER] * extra


def numbers_as_cells(numbers: Iterable[int]) -> list[Any]:
    import torch

    return [torch.tensor([number], dtype=torch.int32) for number in numbers]


def _as_row(value: Any) -> Any:
    import torch

    row = torch.as_tensor(value)
    return row if row.ndim else row[None]


def _is_text(rows: list[Any]) -> bool:
    return all(isinstance(row, str) for row in rows)


def _rows(name: str, column: Any) -> list[Any]:
    import torch

    if isinstance(column, str | bytes) or not isinstance(column, Iterable):
        raise ValueError(f"column {name!r} must be a tensor or a list, not {type(column).__name__}")
    listed = list(column.detach().cpu() if isinstance(column, torch.Tensor) else column)
    if _is_text(listed):
        return listed
    try:
        rows = [_as_row(row).detach().cpu() for row in listed]
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"column {name!r} has a row that is not a tensor: {error}") from None
    for position, row in enumerate(rows):
        if row.dtype == torch.int64 and torch.equal((narrow := row.int()).long(), row):
            rows[position] = narrow
    return rows
