"""A .json file, which may hold one array of values or be JSON Lines."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from rl_transport._base.errors import CodecError
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._tools.archive.lines import LineSource, loadable_of
from rl_transport._tools.archive.rows import Entry

_CHUNK = 2**16
_LONGEST_TOKEN = len("-Infinity")
"""A token that the end of a chunk has cut looks like a mistake at most this far before that end."""
_NOT_BLANK = re.compile(r"[^ \t\r\n\ufeff]")
_DECODER = json.JSONDecoder()


class JsonSource(LineSource):
    """An array is parsed an element at a time, from a window that moves over the text."""

    _text = ""
    _position = 0
    _line = _column = 1
    """Where `_text` starts in the file."""

    def entries(self, start: int) -> Iterator[Entry]:
        if not self._is_array:
            yield from super().entries(start)
            return
        self.unit = "element"
        self._begin()
        for number, value in enumerate(self._elements(), 1):
            if number >= start:
                yield number, functools.partial(loadable_of, value)
        if self._peek():
            raise self._not_json("Extra data", self._position)

    @functools.cached_property
    def _is_array(self) -> bool:
        """JSON Lines may start with an array too, but that ends in its line, and others follow."""
        if not self.is_repeatable or self._begin() != "[":
            return False
        first, _ = self._place(self._position)
        for _ in self._elements():
            if self._line > first:
                return True
        last, _ = self._place(self._position)
        return last > first or not self._peek() or self._place(self._position)[0] == first

    def _begin(self) -> str:
        self._rewind()
        self._text, self._position, self._line, self._column = "", 0, 1, 1
        return self._peek()

    def _elements(self) -> Iterator[Any]:
        self._position += 1
        if self._peek() != "]":
            yield self._value()
            while self._peek() == ",":
                self._position += 1
                self._peek()
                yield self._value()
            if self._peek() != "]":
                raise self._not_json("Expecting ',' delimiter", self._position)
        self._position += 1

    def _value(self) -> Any:
        while True:
            safe = len(self._text) - _LONGEST_TOKEN
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                may_be_cut = error.pos >= safe or error.msg.startswith("Unterminated string")
                if not (may_be_cut and self._read_on()):
                    raise self._not_json(error.msg.removesuffix(" at"), error.pos) from None
            except unless_interrupt(RecursionError, ValueError) as error:
                raise CodecError(f"{self.title} cannot be read as JSON: {error}") from None
            else:
                if end < safe or not self._read_on():  # a number may go on in the next chunk
                    self._position = end
                    return value

    def _peek(self) -> str:
        """Moves to the next character that is not blank. Gives "" at the end of the file."""
        while not (found := _NOT_BLANK.search(self._text, self._position)):
            self._position = len(self._text)
            if not self._read_on():
                return ""
        self._position = found.start()
        return found[0]

    def _read_on(self) -> bool:
        """Drops what is parsed and at least doubles the rest. At the end, it changes nothing."""
        rest, (line, column) = self._text[self._position :], self._place(self._position)
        self._check_length(len(rest), line)
        size, more = min(max(_CHUNK, len(rest)), self._limit + 1 - len(rest)), []
        reached = line + rest.count("\n")
        # By lines, so that a fault in the encoding is named with the right one.
        while size and (text := self._read(functools.partial(self._file.readline, size), reached)):
            more.append(text)
            size, reached = size - len(text), reached + 1
        if more:
            self._text, self._position = "".join([rest, *more]), 0
            self._line, self._column = line, column
        return bool(more)

    def _place(self, position: int) -> tuple[int, int]:
        """The line and the column."""
        if breaks := self._text.count("\n", 0, position):
            return self._line + breaks, position - self._text.rindex("\n", 0, position)
        return self._line, self._column + position

    def _not_json(self, problem: str, position: int) -> CodecError:
        line, column = self._place(position)
        return CodecError(
            f"line {line} of {self.title}: it is not JSON ({problem} at column {column}). "
            f"{self._hint}"
        )
