"""Experiences as JSON Lines: a log for people, without tensors."""

import fcntl
import json
import os
from collections.abc import Iterable
from typing import Any, NoReturn

import rl_transport as rt
from rl_transport.compat.trinity._storage import Counted, default_path

SUFFIXES = (".json", ".jsonl")


class Lines:
    """A file that several processes may append to."""

    def __init__(self, path: str) -> None:
        if not path.endswith(SUFFIXES):
            raise ValueError(f"the path must end in .json or .jsonl, not be {path!r}")
        self._path = os.path.abspath(path)
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        self.write([])

    def write(self, values: Iterable[Any]) -> None:
        lines = [json.dumps(value, ensure_ascii=False, default=_plain) + "\n" for value in values]
        # A lone surrogate, as from a token cut in half, becomes its JSON escape.
        with open(self._path, "a", encoding="utf-8", errors="backslashreplace") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.writelines(lines)


def _plain(value: Any) -> Any:
    for method in ("to_dict", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


class FileWrapper(Counted):
    """Appends experiences, tasks and plain values to a file, one on each line."""

    def __init__(self, storage_config: Any, config: Any) -> None:
        super().__init__("json", storage_config)
        self._lines = Lines(storage_config.path or default_path(storage_config, config, ".jsonl"))

    def write(self, data: list[Any]) -> None:
        if self._is_closed():
            raise rt.Finished(f"{self._name} has been released by all its users, and is closed")
        self._lines.write(data)

    def read(self) -> NoReturn:
        raise NotImplementedError("a file storage can only be written to; use a queue to read")
