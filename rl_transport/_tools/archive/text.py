"""A text file that may be gzipped, or a pipe, read in parts of bounded size."""

import functools
import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from rl_transport._base.errors import CodecError
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._base.text import printable, shown

MAX_UNPACKED = 64 * 2**20
"""The most characters for one value in a gzipped file, whose size says nothing about its text."""
_GZIP = ".gz"


def ending_of(path: Path) -> str:
    """The ending that tells the format: ".csv" for both a.csv and a.csv.gz."""
    return Path(path.name.lower().removesuffix(_GZIP)).suffix


class TextSource:
    """The base of the sources that read text. It unpacks, decodes and numbers the lines."""

    unit = "line"

    def __init__(self, path: Path, encoding: str | None, newline: str | None = None) -> None:
        self.title = shown(str(path))
        self._hint = (
            f"If the file is not in {encoding or 'UTF-8'}, name its encoding, such as utf-16"
        )
        is_gzipped = path.suffix.lower() == _GZIP
        self._limit = MAX_UNPACKED if is_gzipped else sys.maxsize - 1
        self._stored = path.open("rb")
        self.is_repeatable = self._stored.seekable()
        data = gzip.GzipFile(fileobj=self._stored) if is_gzipped else self._stored
        try:
            self._file = io.TextIOWrapper(data, encoding or "utf-8-sig", newline=newline)
        except unless_interrupt(LookupError):
            self._stored.close()
            raise ValueError(f"there is no text encoding {encoding!r}") from None

    def close(self) -> None:
        self._file.close()
        self._stored.close()

    def _rewind(self) -> None:
        if self.is_repeatable:
            self._file.seek(0)

    def _lines(self) -> Iterator[tuple[int, str]]:
        self._rewind()
        number, read = 1, functools.partial(self._file.readline, self._limit + 1)
        while line := self._read(read, number):
            self._check_length(len(line), number)
            # A BOM starts each of the files that were joined to make this one.
            yield number, line.removeprefix("\ufeff")
            number += 1

    def _read(self, read: Callable[[], str], line: int) -> str:
        try:
            return read()
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):  # the file is decoded ahead of its lines
                line += error.object[: error.start].count(b"\n")
            raise CodecError(
                f"line {line} of {self.title} cannot be read as text. {self._hint}. If it is "
                f"compressed, it must be gzipped and end in {_GZIP}"
            ) from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise CodecError(f"{self.title} cannot be unpacked: {printable(str(error))}") from None

    def _check_length(self, length: int, line: int) -> None:
        if length > self._limit:
            raise CodecError(
                f"line {line} of {self.title} starts a value of more than {self._limit:,} "
                "characters, the limit in a gzipped file. If that is intended, unpack the file"
            )
