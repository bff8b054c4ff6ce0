"""Which kind of archive a path or URL names."""

import os
import re
from pathlib import Path
from types import ModuleType

from rl_transport._archive.lines import LineSink, LineSource
from rl_transport._archive.rows import Origin, Sink, Source

Place = str | os.PathLike[str]

_LINES = (".jsonl", ".ndjson")
_SQLITE = (".sqlite", ".sqlite3", ".db")


def open_sink(target: Place, origin: Origin) -> Sink:
    place = _parsed(target)
    if isinstance(place, str) or place.suffix.lower() in _SQLITE:
        return _sql().SqlSink(place)  # type: ignore[no-any-return]
    if place.suffix.lower() not in _LINES:
        endings = ", ".join(_LINES + _SQLITE)
        raise ValueError(f"the target must be an SQL URL or a file that ends in one of {endings}")
    return LineSink(place, origin)


def open_source(source: Place, encoding: str | None) -> Source:
    place = _parsed(source)
    if isinstance(place, str) or place.suffix.lower() in _SQLITE:
        return _sql().SqlSource(place)  # type: ignore[no-any-return]
    return LineSource(place, encoding)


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


def _sql() -> ModuleType:
    try:
        from rl_transport._archive import sql
    except ModuleNotFoundError as error:
        raise ValueError(
            f"SQL archives need SQLAlchemy, which the [sql] extra installs ({error})"
        ) from None
    return sql
