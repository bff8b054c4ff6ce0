"""Which kind of archive a path or URL names."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rl_transport._tools.archive import delimited
from rl_transport._tools.archive.json_array import JsonSource
from rl_transport._tools.archive.lines import LineSink, LineSource
from rl_transport._tools.archive.rows import Origin, QueueSink, SnapshotSink, Source
from rl_transport._tools.archive.text import ending_of

if TYPE_CHECKING:
    from rl_transport._tools.archive.sql import SqlSink

Place = str | os.PathLike[str]

_LINES = (".jsonl", ".ndjson")
_SQLITE = (".sqlite", ".sqlite3", ".db")
_PARQUET = ".parquet"
_NEEDS = {"parquet": "Parquet needs pyarrow", "sql": "SQL archives need SQLAlchemy"}


def open_queue_sink(target: Place, origin: Origin) -> QueueSink:
    if path := parquet_path(target):
        with importing("parquet"):
            from rl_transport._tools.archive.parquet.folder import FolderSink
        return FolderSink(path, origin)
    return _open_shared_sink(target, origin)


def open_snapshot_sink(target: Place, origin: Origin) -> SnapshotSink:
    if path := parquet_path(target):
        with importing("parquet"):
            from rl_transport._tools.archive.parquet.snapshot import SnapshotFile
        return SnapshotFile(path)
    return _open_shared_sink(target, origin)


def _open_shared_sink(target: Place, origin: Origin) -> "LineSink | SqlSink":
    """These hold queues and snapshots alike."""
    place = _parsed(target)
    if isinstance(place, str) or place.suffix.lower() in _SQLITE:
        with importing("sql"):
            from rl_transport._tools.archive import sql
        return sql.SqlSink(place)
    if place.suffix.lower() not in _LINES:
        endings = ", ".join((*_LINES, _PARQUET, *_SQLITE))
        raise ValueError(f"the target must be an SQL URL or a file that ends in one of {endings}")
    return LineSink(place, origin)


def open_source(source: Place, encoding: str | None) -> Source:
    place = _parsed(source)
    if isinstance(place, str) or place.suffix.lower() in _SQLITE:
        with importing("sql"):
            from rl_transport._tools.archive import sql
        return sql.SqlSource(place)
    if parquet_path(place) or (place.is_dir() and any(place.glob(f"*{_PARQUET}"))):
        with importing("parquet"):
            from rl_transport._tools.archive.parquet.source import ParquetSource
        return ParquetSource(place)
    if ending_of(place) in delimited.ENDINGS:
        return delimited.DelimitedSource(place, encoding)
    return (JsonSource if ending_of(place) == ".json" else LineSource)(place, encoding)


def parquet_path(place: Place) -> Path | None:
    parsed = _parsed(place)
    return parsed if isinstance(parsed, Path) and parsed.suffix.lower() == _PARQUET else None


@contextlib.contextmanager
def importing(extra: str) -> Iterator[None]:
    """For the import of a module that needs an extra, which the error then names."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ValueError(f"{_NEEDS[extra]}, which the [{extra}] extra installs ({error})") from None


def _parsed(place: Place) -> str | Path:
    """A URL as text, or else a path."""
    if isinstance(place, str) and "://" in place:
        return place
    path = Path(place).expanduser()
    # Errors name files, and a mistyped URL has a password in it.
    if re.search(r":.*(@|password=)", str(path)) and not path.exists():
        raise ValueError(
            "an SQL URL must be a str of the form dialect+driver://user:password@host/database"
        )
    return path
