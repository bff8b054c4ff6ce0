"""Archives as a table in an SQL database. Only this module imports SQLAlchemy."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.exc import ArgumentError, DBAPIError, IntegrityError, SQLAlchemyError

from rl_transport._base.errors import CodecError, Unavailable
from rl_transport._base.interrupts import ignoring, unless_interrupt
from rl_transport._base.text import printable, shown
from rl_transport._tools.archive.outline import storable
from rl_transport._tools.archive.rows import (
    BATCH_BYTES,
    BATCH_ITEMS,
    FORMAT,
    Entry,
    Fingerprint,
    Loadable,
    Origin,
    Owner,
    Row,
    checked_labels,
    in_batches,
)

TABLE = sa.Table(
    "rl_transport_archive",
    sa.MetaData(),
    sa.Column("position", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("format", sa.Integer, nullable=False),
    sa.Column("id", sa.String(32), nullable=False, unique=True),
    *(sa.Column(name, sa.Text, nullable=False) for name in Origin._fields),
    sa.Column("key", sa.BigInteger, nullable=False),
    sa.Column("worker", sa.BigInteger),
    sa.Column("version", sa.BigInteger),
    sa.Column("priority", sa.Double),
    sa.Column("value", sa.JSON().with_variant(JSONB, "postgresql")),
    sa.Column("frame", sa.LargeBinary, nullable=False),
)
SETTINGS = sa.Table(
    "rl_transport_settings",
    sa.MetaData(),
    *(sa.Column(name, sa.Text, nullable=False) for name in ("run", "kind", "name")),
    sa.Column("settings", sa.JSON, nullable=False),
)
_SQLITE_PATIENCE = 60.0


def _storable(value: Any) -> Any:
    """PostgreSQL has no NUL in text."""
    if isinstance(value, str):
        return storable(value).replace("\0", "\ufffd")
    if isinstance(value, dict):
        return {_storable(key): _storable(child) for key, child in value.items()}
    return list(map(_storable, value)) if isinstance(value, list) else value


def _columns(row: Row) -> dict[str, Any]:
    columns = _storable({**row.labels, "value": row.value.outline.value})
    return {**columns, "format": FORMAT, "frame": row.value.frame}


def _parsed(place: str | Path) -> sa.URL:
    if isinstance(place, Path):
        return sa.URL.create("sqlite", database=str(place))
    with ignoring(ArgumentError, ValueError):
        url = sa.make_url(place)
        # After a bare @ in a password, its rest would pass for the host or database, and be shown.
        if url.get_backend_name() == "sqlite" or place.count("@") == (url.username is not None):
            return url
    raise ValueError(
        "the SQL URL is malformed: write dialect+driver://user:password@host:port/database, "
        "with any other @ as %40"
    )


class _Database:
    """An SQL database that holds archives, with what reading and writing have in common."""

    def __init__(self, place: str | Path) -> None:
        self._url = url = _parsed(place)
        self._is_sqlite = url.get_backend_name() == "sqlite"
        # Options are left out as well, since any of them may be a secret.
        bare = sa.URL.create(url.drivername, url.username, None, url.host, url.port, url.database)
        self.title = shown(url.database or "") if self._is_sqlite else printable(str(bare))
        if self._is_sqlite and url.database in (None, "", ":memory:"):
            raise ValueError("an SQLite archive needs a file, as in sqlite:///rollouts.db")
        options = {"timeout": _SQLITE_PATIENCE} if self._is_sqlite else {}
        try:
            self._engine = sa.create_engine(
                url, connect_args=options, hide_parameters=True, pool_pre_ping=True
            )
        except ImportError as error:
            raise ValueError(f"{url.drivername} needs a driver: {error}") from None
        except unless_interrupt(ArgumentError, TypeError, ValueError) as error:
            raise ValueError(f"cannot use {self.title}: {self._told(error)}") from None

    def close(self) -> None:
        self._engine.dispose()

    def _told(self, error: Exception) -> str:
        message = str(error.orig if isinstance(error, DBAPIError) else error).strip()
        secrets = [self._url.password or ""]
        for option, values in self._url.normalized_query.items():
            if any(word in option.lower() for word in ("pass", "pwd", "secret", "token", "odbc")):
                secrets += values
        for secret in filter(None, secrets):
            message = message.replace(secret, "***")
        return printable(message.partition("\n")[0])

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                if self._is_sqlite:  # by default, a power cut can undo the last commit
                    connection.exec_driver_sql("PRAGMA synchronous = EXTRA")
                yield connection
        except SQLAlchemyError as error:
            failure = _Conflict if isinstance(error, IntegrityError) else Unavailable
            raise failure(f"cannot use {self.title}: {self._told(error)}") from None


class _Conflict(Unavailable):
    """Another writer got there first."""


class SqlSink(_Database):
    """Writes a queue's items or a buffer's snapshot to a database."""

    def __init__(self, place: str | Path) -> None:
        super().__init__(place)
        try:
            self._prepare()
        except BaseException:
            self.close()
            raise

    def append(self, rows: list[Row]) -> int:
        with contextlib.suppress(_Conflict):
            return self._append(rows)
        return self._append(rows)

    def replace(
        self,
        origin: Origin,
        settings: Mapping[str, Any],
        rows: Iterable[Row],
        loaded: Mapping[Owner, str],
    ) -> int:
        same = {label: _storable(getattr(origin, label)) for label in ("run", "kind", "name")}
        count = 0
        self._create(SETTINGS)
        with self._transaction() as connection:
            replaced = [same]
            for owner, fingerprint in loaded.items():
                its = _storable({**owner._asdict(), "kind": origin.kind})
                ids = sa.select(TABLE.c.id).filter_by(**its).order_by(TABLE.c.position)
                if its != same and str(Fingerprint(connection.scalars(ids))) == fingerprint:
                    replaced.append(its)
            for table, labels in itertools.product((TABLE, SETTINGS), replaced):
                connection.execute(table.delete().filter_by(**labels))
            connection.execute(SETTINGS.insert(), {**same, "settings": settings})
            for page in in_batches(rows, lambda row: len(row.value.frame)):
                connection.execute(TABLE.insert(), list(map(_columns, page)))
                count += len(page)
        return count

    def _create(self, table: sa.Table) -> None:
        with self._transaction() as connection:
            exists = sa.inspect(connection).has_table(table.name)
        if not exists:
            with contextlib.suppress(_Conflict), self._transaction() as connection:
                connection.execute(sa.schema.CreateTable(table, if_not_exists=True))

    def _prepare(self) -> None:
        self._create(TABLE)
        with self._transaction() as connection:
            newest = sa.select(TABLE.c.format).order_by(TABLE.c.position.desc()).limit(1)
            if (found := connection.scalar(newest)) not in (None, FORMAT):
                raise CodecError(
                    f"{self.title} has archive format {found!r}; this version writes {FORMAT}"
                )

    def _append(self, rows: list[Row]) -> int:
        with self._transaction() as connection:
            query = sa.select(TABLE.c.id).where(TABLE.c.id.in_([row.id for row in rows]))
            present = set(connection.scalars(query))
            new = [_columns(row) for row in rows if row.id not in present]
            if new:
                connection.execute(TABLE.insert(), new)
        return len(new)


class SqlSource(_Database):
    """Reads the rows of an archive in a database, page by page."""

    unit = "row"
    is_repeatable = True

    def __init__(self, place: str | Path) -> None:
        super().__init__(place)
        if self._is_sqlite and "uri" not in self._url.query:
            os.stat(self._url.database or "")  # SQLite would create it

    def entries(self, start: int) -> Iterator[Entry]:
        """Reads in short transactions, so that a load that waits for room blocks no archive."""
        with self._transaction() as connection:
            if not sa.inspect(connection).has_table(TABLE.name):
                raise CodecError(f"{self.title} is no archive: it has no table {TABLE.name}")
            has_settings = sa.inspect(connection).has_table(SETTINGS.name)
            saved = connection.execute(SETTINGS.select()).mappings().all() if has_settings else []
        for labels in saved:
            yield 0, functools.partial(Loadable.of_settings, dict(labels))
        wanted = sa.select(*(column for column in TABLE.c if column.name != "value"))
        size = 1
        while True:
            query = wanted.where(TABLE.c.position >= start).order_by(TABLE.c.position).limit(size)
            with self._transaction() as connection:
                page = [dict(columns) for columns in connection.execute(query).mappings()]
            if not page:
                return
            for columns in page:
                yield columns["position"], functools.partial(_loadable, columns)
            start = page[-1]["position"] + 1
            largest = max(len(columns["frame"]) for columns in page)
            size = max(1, min(BATCH_ITEMS, BATCH_BYTES // (largest + 1)))


def _loadable(columns: Mapping[str, Any]) -> Loadable:
    return Loadable.of(columns["frame"], checked_labels(columns["format"], columns))
