"""Archives as JSON Lines files."""

import base64
import contextlib
import functools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from rl_transport._base.errors import CodecError
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._base.text import log, shown
from rl_transport._tools.archive.files import WrittenIds, lock, replacing, sync_directory
from rl_transport._tools.archive.rows import (
    FORMAT,
    Entry,
    Fingerprint,
    Loadable,
    Origin,
    Owner,
    Row,
    checked_labels,
)
from rl_transport._tools.archive.text import TextSource
from rl_transport._values.codec import encode

MARK = "rl_transport"
_OPENING = b'{"%b":' % MARK.encode()


def _line(row: Row, **more: Any) -> bytes:
    record = {**row.labels, **more, "value": row.value.outline.value}
    if not row.value.outline.is_whole:
        record["frame"] = base64.b64encode(row.value.frame).decode()
    return _marked(record)


def _marked(record: Mapping[str, Any]) -> bytes:
    # ASCII, so that no tool finds a line break inside a line.
    text = json.dumps({MARK: FORMAT, **record}, separators=(",", ":"), allow_nan=False)
    return text.encode() + b"\n"


class LineSink:
    """The one writer of a file. The file alone says what is in it, so no crash can mislead it."""

    def __init__(self, path: Path, origin: Origin) -> None:
        self._path, self._title = path.resolve(), shown(str(path))
        with contextlib.ExitStack() as stack:
            self._file = stack.enter_context(self._path.open("a+b", buffering=0))
            lock(self._file.fileno(), self._path, self._title)
            self._ids = stack.enter_context(contextlib.closing(WrittenIds()))
            for record, _ in self._records():
                if record.get("epoch") == origin.epoch:
                    self._ids.add(str(record.get("id")))
            os.fsync(self._file.fileno())  # a killed writer may not have got this far
            sync_directory(self._path.parent)
            self._opened = stack.pop_all()

    def append(self, rows: list[Row]) -> int:
        lines = [_line(row) for row in rows if self._ids.add(row.id)]
        if lines:
            self._write(b"".join(lines))
            os.fsync(self._file.fileno())
        return len(lines)

    def replace(
        self,
        origin: Origin,
        settings: Mapping[str, Any],
        rows: Iterable[Row],
        loaded: Mapping[Owner, str],
    ) -> int:
        replaced, count = {Owner(origin.run, origin.name)}, 0
        replaced |= self._holding({owner: loaded[owner] for owner in loaded.keys() - replaced})
        with replacing(self._path, self._title) as file:
            for record, line in self._records():
                if Owner.of(record) not in replaced:
                    file.write(line)
            # Every line has the settings, so that they outlast `tail`, `grep` and a later start.
            for row in rows:
                file.write(_line(row, settings=settings))
                count += 1
            if not count:
                file.write(_marked({**origin._asdict(), "settings": settings}))
        return count

    def close(self) -> None:
        self._opened.close()

    def _holding(self, snapshots: Mapping[Owner, str]) -> set[Owner]:
        """Those of the snapshots that the file has."""
        found = {owner: Fingerprint() for owner in snapshots}
        for record, _ in self._records() if snapshots else ():
            if (owner := Owner.of(record)) in found and "id" in record:
                found[owner].add(record["id"])
        return {owner for owner in found if str(found[owner]) == snapshots[owner]}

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
                except unless_interrupt(ValueError, RecursionError):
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


class LineSource(TextSource):
    """Reads JSON Lines: an archive, or the user's own values."""

    def entries(self, start: int) -> Iterator[Entry]:
        for number, line in self._lines():
            if number >= start and line.strip():
                yield number, functools.partial(self._parse, number, line)

    def _parse(self, number: int, line: str) -> Loadable:
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            hint = "Each line must hold one whole value"
            if not line.endswith("\n"):
                hint = "The file ends in this line, and may have been cut short"
            if number == 1 and line.lstrip().startswith("["):
                hint += ". A file that is one array must end in .json"
            elif number == 1 and not line.lstrip().startswith("{"):
                hint += ". A table must end in .csv or .tsv"
            if number == 1:
                hint += f". {self._hint}"
            column = min(error.pos, len(line.rstrip())) + 1
            problem = error.msg.removesuffix(" at")
            raise ValueError(f"it is not JSON ({problem} at column {column}). {hint}") from None
        return loadable_of(record)


def loadable_of(record: Any) -> Loadable:
    """From parsed JSON, which is either an archive's record or a value."""
    if not isinstance(record, dict) or MARK not in record:
        return Loadable(encode(record), {})
    labels = checked_labels(record[MARK], record)
    if record.get("frame") is not None:
        try:
            frame = base64.b64decode(record["frame"], validate=True)
        except unless_interrupt(TypeError, ValueError):
            raise ValueError("its frame is not base64") from None
        return Loadable.of(frame, labels)
    if "value" in record:
        return Loadable(encode(record["value"]), labels)
    if labels["settings"] is not None and "id" not in record:  # the snapshot of an empty buffer
        return Loadable.of_settings(labels)
    raise ValueError("it has neither a value nor a frame")
