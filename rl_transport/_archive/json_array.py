"""A .json file, which may hold one array of values or be JSON Lines."""

import functools
import json
from collections.abc import Iterator
from typing import Any

from rl_transport._archive.lines import LineSource, loadable_of
from rl_transport._archive.rows import Entry
from rl_transport._errors import CodecError


class JsonSource(LineSource):
    @functools.cached_property
    def _array(self) -> list[Any] | None:
        """None for JSON Lines, whose first line may be an array too."""
        if not self.is_repeatable:
            return None
        first = next((line for _, line in self._lines() if line.strip()), "")
        if not first.lstrip().startswith("["):
            return None
        text = "".join(line for _, line in self._lines())
        try:
            array: list[Any] = json.loads(text)
        except json.JSONDecodeError as error:
            if error.msg == "Extra data" and text[: error.pos].strip() == first.strip():
                return None
            problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            raise CodecError(
                f"line {error.lineno} of {self.title}: it is not JSON ({problem}). {self._hint}"
            ) from None
        except (RecursionError, ValueError) as error:
            raise CodecError(f"{self.title} cannot be read as JSON: {error}") from None
        self.unit = "element"
        return array

    def entries(self, start: int) -> Iterator[Entry]:
        if self._array is None:
            yield from super().entries(start)
            return
        for number, value in enumerate(self._array[start - 1 :], start):
            yield number, functools.partial(loadable_of, value)
