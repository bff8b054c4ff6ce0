"""Archives as JSON Lines files."""

import base64
import contextlib
import fcntl
import functools
import json
import os
import shutil
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from rl_transport._archive.rows import FORMAT, Loadable, Origin, Row, checked_labels
from rl_transport._codec import encode
from rl_transport._errors import CodecError, Unavailable
from rl_transport._text import log, shown

MARK = "rl_transport"
_OPENING = b'{"%b":' % MARK.encode()
_ENCODING_HINT = "If the file is not in {}, name its encoding, such as utf-16"


def _line(row: Row) -> bytes:
    record = {MARK: FORMAT, **row.labels, "value": row.value.outline.value}
    if not row.value.outline.is_whole:
        record["frame"] = base64.b64encode(row.value.frame).decode()
    # ASCII, so that no tool finds a line break inside a line.
    return json.dumps(record, separators=(",", ":"), allow_nan=False).encode() + b"\n"


def _sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class LineSink:
    """The one writer of a file. The file alone says what is in it, so no crash can mislead it."""

    def __init__(self, path: Path, origin: Origin) -> None:
        self._path, self._title = path.resolve(), shown(str(path))
        with contextlib.ExitStack() as stack:
            self._file = stack.enter_context(self._path.open("a+b", buffering=0))
            self._lock()
            # A nameless database spills to disk, so memory stays level in an endless run.
            self._ids = stack.enter_context(contextlib.closing(sqlite3.connect("")))
            self._ids.execute("CREATE TABLE ids (id TEXT PRIMARY KEY) WITHOUT ROWID")
            for record, _ in self._records():
                if record.get("epoch") == origin.epoch:
                    self._is_new(str(record.get("id")))
            os.fsync(self._file.fileno())  # a killed writer may not have got this far
            _sync_directory(self._path.parent)
            self._opened = stack.pop_all()

    def append(self, rows: list[Row]) -> int:
        lines = [_line(row) for row in rows if self._is_new(row.id)]
        if lines:
            self._write(b"".join(lines))
            os.fsync(self._file.fileno())
        return len(lines)

    def replace(self, origin: Origin, rows: Iterable[Row]) -> int:
        draft, count = self._path.with_name(f".{self._path.name}.draft"), 0
        same = {"run": origin.run, "kind": origin.kind, "name": origin.name}
        try:
            with draft.open("wb") as file:
                shutil.copymode(self._path, draft)
                for record, line in self._records():
                    if any(record.get(label) != value for label, value in same.items()):
                        file.write(line)
                for row in rows:
                    file.write(_line(row))
                    count += 1
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)
        _sync_directory(self._path.parent)
        return count

    def close(self) -> None:
        self._opened.close()

    def _lock(self) -> None:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(self._file.fileno()), self._path.stat()):
                return
        raise Unavailable(f"another archive is writing to {self._title}")

    def _is_new(self, identifier: str) -> bool:
        return self._ids.execute("INSERT OR IGNORE INTO ids VALUES (?)", [identifier]).rowcount > 0

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest) :]

    def _records(self) -> Iterator[tuple[dict[str, Any], bytes]]:
        """Each record and its line. A last line that a crash has torn is mended or cut off."""
        reader: BinaryIO
        with open(self._file.fileno(), "rb", closefd=False) as reader:
            reader.seek(0)
            for number, line in enumerate(reader, 1):
                is_ended = line.endswith(b"\n")
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    record = None
                if isinstance(record, dict) and record.get(MARK) == FORMAT:
                    if not is_ended:
                        self._write(b"\n")
                    yield record, line
                elif not is_ended and _OPENING.startswith(line[: len(_OPENING)].rstrip(b"\0")):
                    log.warning("cut off the unfinished line %d of %s", number, self._title)
                    self._file.truncate(reader.tell() - len(line))
                elif line.strip():
                    raise CodecError(
                        f"line {number} of {self._title} is not a record of archive format "
                        f"{FORMAT}, so nothing was added. Name another file, or remove that line"
                    )


class LineSource:
    unit = "line"

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.title = shown(str(path))
        self._hint = _ENCODING_HINT.format(encoding or "UTF-8")
        try:
            self._file = path.open(encoding=encoding or "utf-8-sig")
        except LookupError:
            raise ValueError(f"there is no text encoding {encoding!r}") from None
        self.is_repeatable = self._file.seekable()

    def entries(self, start: int) -> Iterator[tuple[int, Callable[[], Loadable]]]:
        if self.is_repeatable:
            self._file.seek(0)
        number = 0
        try:
            for number, line in enumerate(self._file, 1):
                if number >= start and line.strip():
                    yield number, functools.partial(self._parse, number, line)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):  # the file is decoded ahead of its lines
                number += error.object[: error.start].count(b"\n")
            raise CodecError(
                f"line {number + 1} of {self.title} cannot be read as text. {self._hint}"
            ) from None

    def close(self) -> None:
        self._file.close()

    def _parse(self, number: int, line: str) -> Loadable:
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            hint = "Each line must hold one whole value"
            if not line.endswith("\n"):
                hint = "The file ends in this line, and may have been cut short"
            if number == 1:
                hint += f". {self._hint}"
            column = min(error.pos, len(line.rstrip())) + 1
            problem = error.msg.removesuffix(" at")
            raise ValueError(f"it is not JSON ({problem} at column {column}). {hint}") from None
        if not isinstance(record, dict) or MARK not in record:
            return Loadable(encode(record), {})
        labels = checked_labels(record[MARK], record)
        if record.get("frame") is not None:
            try:
                frame = base64.b64decode(record["frame"], validate=True)
            except (TypeError, ValueError):
                raise ValueError("its frame is not base64") from None
            return Loadable.of(frame, labels)
        if "value" not in record:
            raise ValueError("it has neither a value nor a frame")
        return Loadable(encode(record["value"]), labels)
