"""CSV and TSV files. A row is a dict, and its cells are text, since the file has no types."""

import functools
import importlib.util
import itertools
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl_transport._base.errors import CodecError
from rl_transport._base.text import shown
from rl_transport._tools.archive.rows import Entry, Loadable
from rl_transport._tools.archive.text import TextSource, ending_of
from rl_transport._values.codec import encode

ENDINGS = {".csv": ",;\t|", ".tsv": "\t"}
"""The delimiters that a header may use. If it has several, the earliest here counts."""
_DECLARATION = re.compile(r'"?sep=([^\w\s"]|\t)"?\s*')  # as Excel reads it
_LINES_BELOW = 4
_QUOTED = re.compile(r'"[^"]*"?')


@functools.cache
def _csv() -> Any:
    """A copy of the csv module's core, as its limit on cells would change for the whole process."""
    spec: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(sys.maxsize)
    return module


class DelimitedSource(TextSource):
    """Reads the rows of a CSV or TSV file."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        super().__init__(path, encoding, newline="")  # line breaks inside cells stay as they are
        self._delimiters = ENDINGS[ending_of(path)]

    def entries(self, start: int) -> Iterator[Entry]:
        rows = ((number, cells) for number, cells in self._rows() if any(map(str.strip, cells)))
        for first, cells in itertools.islice(rows, 1):
            header = _Header(first, [cell.strip() for cell in cells])
            for name, count in Counter(filter(None, header.names)).items():
                if count > 1:
                    raise CodecError(
                        f"line {first} of {self.title} names {count} columns {shown(name)!r}. The "
                        "first row must give each column a name of its own"
                    )
            for number, cells in rows:
                if number >= start:
                    yield number, functools.partial(header.loadable, cells)

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row, with the line in which it starts."""
        lines: Iterator[tuple[int, str]]
        lines = itertools.dropwhile(lambda pair: not pair[1].strip(), self._lines())
        number, first = next(lines, (1, ""))
        if "\0" in first:
            raise CodecError(f"line {number} of {self.title} cannot be read as text. {self._hint}")
        if declared := _DECLARATION.fullmatch(first):
            delimiter, is_spaced = declared[1], False
        else:
            below = list(itertools.islice(lines, _LINES_BELOW))
            delimiter, is_spaced = self._delimiter_in(first, "".join(line for _, line in below))
            lines = itertools.chain([(number, first)], below, lines)
        length = 0

        def counted() -> Iterator[str]:
            nonlocal number, length
            for current, line in lines:
                number, length = number if length else current, length + len(line)
                self._check_length(length, number)
                yield line

        try:
            for cells in _csv().reader(
                counted(), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
            ):
                yield number, cells
                length = 0
        except _csv().Error as error:
            raise CodecError(
                f"line {number} of {self.title}: a quoted cell does not end properly ({error}). A "
                "cell that starts with a quote must end with one, and have those inside it doubled"
            ) from None

    def _delimiter_in(self, header: str, below: str) -> tuple[str, bool]:
        """Also whether a space follows each, as in a file that was typed."""
        bare, usual = _QUOTED.sub("name", header), self._delimiters[0]
        # What only the header has is part of a name, as in a single column called P(a|b).
        possible = [each for each in self._delimiters if each == usual or each in below]
        delimiter = next((each for each in possible if each in bare), usual)
        return delimiter, 0 < bare.count(delimiter) == bare.count(f"{delimiter} ")


class _Header:
    """A table's column names, which check each row and turn it into a dict."""

    def __init__(self, line: int, names: list[str]) -> None:
        self.names = names
        self._advice = f"Line {line} must name the columns, with no title above them"
        # A data frame writes its index as a first column without a name.
        self._unnamed = [column for column, name in enumerate(names) if column and not name]

    def loadable(self, cells: list[str]) -> Loadable:
        if len(cells) != len(self.names):
            raise ValueError(
                f"it has {len(cells)} cell{'s' * (len(cells) != 1)}, but the header has "
                f"{len(self.names)}. {self._advice}, and a cell that holds the delimiter or a "
                "line break must be in quotes"
            )
        if len(cells) > 1 and cells == self.names:
            raise ValueError("it repeats the header, as where files were joined. Remove it")
        for column in self._unnamed:
            if cells[column].strip():
                raise ValueError(
                    f"its cell {column + 1} is in a column with no name. {self._advice}"
                )
        row = {name: cell for name, cell in zip(self.names, cells, strict=True) if name}
        return Loadable(encode(row if self.names[0] else {"": cells[0], **row}), {})
