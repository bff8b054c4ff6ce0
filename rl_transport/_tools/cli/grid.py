"""Aligned columns of plain text, of which the least important give way in a narrow terminal."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from rl_transport._tools.cli.common import plain

_GAP = 2


class Column(NamedTuple):
    """How one column looks, and how it gives way."""

    title: str
    expendable: int = 0
    """The highest goes first, and 0 never does."""
    numeric: bool = False
    shortest: int | None = None
    """How far its text may be cut before a column has to go."""
    styles: Mapping[str, str] = {}
    """For cells that are one of these words."""


def grid(
    columns: Sequence[Column], rows: Sequence[Mapping[str, str]], width: int | None = None
) -> list[Text]:
    """A heading and a line for each row. A column that is empty throughout is left out."""
    cells = [{title: plain(cell) for title, cell in row.items()} for row in rows]
    shown = [column for column in columns if any(row.get(column.title) for row in cells)]
    cells.insert(0, {column.title: column.title for column in shown})
    sizes = {c.title: max(cell_len(row.get(c.title, "")) for row in cells) for c in shown}
    if width is not None:
        shown = _fit(shown, sizes, width)
    lines = []
    for row in cells:
        texts = [_cell(column, row.get(column.title, ""), sizes[column.title]) for column in shown]
        lines.append(Text(" " * _GAP).join(texts))
        lines[-1].rstrip()
    lines[0].stylize("dim")
    return lines if rows else []


def _fit(columns: list[Column], sizes: dict[str, int], width: int) -> list[Column]:
    """The columns that stay. Lowers `sizes` where that is needed."""

    def least(column: Column) -> int:
        return min(sizes[column.title], column.shortest or sizes[column.title])

    for column in sorted(columns, key=lambda column: -column.expendable):
        if column.expendable and sum(least(each) + _GAP for each in columns) - _GAP > width:
            columns = [each for each in columns if each is not column]
    for column in reversed(columns):
        excess = sum(sizes[each.title] + _GAP for each in columns) - _GAP - width
        sizes[column.title] = max(least(column), sizes[column.title] - max(0, excess))
    return columns


def _cell(column: Column, content: str, size: int) -> Text:
    text = Text(content, style=column.styles.get(content, ""))
    text.truncate(size, overflow="ellipsis")
    text.align("right" if column.numeric else "left", size)
    return text
