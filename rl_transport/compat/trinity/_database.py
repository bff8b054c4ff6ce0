"""Experiences as rows of a SQL table, with the columns of Trinity-RFT 0.2."""

import functools
import os
import pickle
import time
from collections.abc import Callable
from typing import Any, TypeVar

import rl_transport as rt
from rl_transport.compat.trinity._experience import register_experience_types
from rl_transport.compat.trinity._storage import Counted, default_path, installation

T = TypeVar("T")

URL_PREFIXES = ("sqlite:///", "postgresql://", "mysql://")
_POLL_SECONDS = 0.1
_ORDERS: dict[str, Callable[[Any], list[Any]]] = {
    "lfu": lambda columns: [columns.consumed, columns.id.desc()],
    "lru": lambda columns: [columns.id.desc()],
    "priority": lambda columns: [columns.priority.desc(), columns.id.desc()],
}


@functools.cache
def _sqlalchemy() -> Any:
    try:
        import sqlalchemy
    except ImportError as error:
        raise ImportError("SQL storage needs SQLAlchemy: it comes with the extra [sql]") from error
    return sqlalchemy


@functools.lru_cache(maxsize=64)
def _open(url: str, name: str) -> tuple[Any, Any]:
    sql = _sqlalchemy()
    table = sql.Table(
        name,
        sql.MetaData(),
        sql.Column("id", sql.Integer, primary_key=True, autoincrement=True),
        sql.Column("serialized_exp", sql.LargeBinary(2**32 - 1)),
        sql.Column("prompt", sql.Text),
        sql.Column("response", sql.Text),
        sql.Column("reward", sql.Float),
        sql.Column("consumed", sql.Integer, default=0),
        sql.Column("priority", sql.Float, default=0.0),
    )
    return sql.create_engine(url, poolclass=sql.NullPool), table  # no connection to fork


class Rows:
    """One table, created if need be. It holds no connection, so it pickles."""

    def __init__(self, url: str, name: str, config: Any) -> None:
        self._url, self._name = url, name
        self._allow_pickle = installation.current().allow_pickle
        self._tries = max(getattr(config, "max_retry_times", 3), 1)
        self._interval = getattr(config, "max_retry_interval", 1)
        if url.startswith("sqlite:///"):
            os.makedirs(os.path.dirname(url.removeprefix("sqlite:///")) or ".", exist_ok=True)
        create = _sqlalchemy().schema.CreateTable
        self._transact(lambda session, table: session.execute(create(table, if_not_exists=True)))

    def write(self, experiences: list[Any]) -> None:
        register_experience_types()
        rows = [
            {
                "serialized_exp": self._dump(experience),
                "prompt": _text(getattr(experience, "prompt_text", None)),
                "response": _text(getattr(experience, "response_text", None)),
                "reward": None if experience.reward is None else float(experience.reward),
            }
            for experience in experiences
        ]
        if rows:
            self._transact(lambda session, table: session.execute(table.insert(), rows))

    def read(self, count: int, order: str) -> list[Any] | None:
        """`count` different rows that have a reward, or None if there are fewer."""
        register_experience_types()

        def take(session: Any, table: Any) -> list[Any] | None:
            columns = table.c
            if session.dialect.name == "sqlite":  # it has no FOR UPDATE
                session.exec_driver_sql("BEGIN IMMEDIATE")
            chosen = (
                _sqlalchemy()
                .select(columns.id, columns.serialized_exp)
                .where(columns.reward.is_not(None))
                .order_by(*_ORDERS[order](columns))
            )
            rows = session.execute(chosen.limit(count).with_for_update()).all()
            if len(rows) < count:
                return None
            counted = table.update().where(columns.id.in_([row.id for row in rows]))
            session.execute(counted.values(consumed=columns.consumed + 1))
            return [self._load(row) for row in rows]

        return self._transact(take)

    def _dump(self, experience: Any) -> bytes:
        """Where pickle is allowed, the host's own readers can read the row too."""
        return pickle.dumps(experience) if self._allow_pickle else rt.dumps(experience)

    def _load(self, row: Any) -> Any:
        if not row.serialized_exp.startswith(pickle.PROTO):
            return rt.loads(row.serialized_exp)
        if not self._allow_pickle:
            raise rt.CodecError(
                f"row {row.id} of table {self._name!r} is a pickle, and reading one can run any "
                "code; if you trust the database, install with allow_pickle=True"
            )
        return pickle.loads(row.serialized_exp)

    def _transact(self, work: Callable[[Any, Any], T]) -> T:
        engine, table = _open(self._url, self._name)
        errors = _sqlalchemy().exc
        tries = self._tries
        while True:
            try:
                with engine.begin() as session:
                    return work(session, table)
            # The second is what PostgreSQL raises when two processes create the table at once.
            except (errors.OperationalError, errors.IntegrityError):
                if not (tries := tries - 1):
                    raise
                time.sleep(self._interval)


def _text(text: str | None) -> str | None:
    """Without what databases refuse. The experience itself keeps the exact text."""
    return text and text.replace("\0", "\ufffd").encode(errors="replace").decode()


class DBWrapper(Counted):
    """A read leaves its rows in the table, and counts that they were read."""

    def __init__(self, storage_config: Any, config: Any) -> None:
        super().__init__("sql", storage_config)
        url = storage_config.path or f"sqlite:///{default_path(storage_config, config, '.db')}"
        self._rows = Rows(url, storage_config.name, config)
        self._timeout = getattr(storage_config, "max_read_timeout", 1800)
        self.batch_size = config.train_batch_size

    def write(self, data: list[Any]) -> None:
        """Add the experiences in one transaction."""
        self._rows.write(data)

    def read(self, batch_size: int | None = None, strategy: Any = None) -> list[Any]:
        """Wait for a full batch, by LFU (the default), LRU or PRIORITY. Stops once it is closed."""
        order = str(getattr(strategy, "value", strategy) or "lfu").lower()
        if order not in _ORDERS:
            raise NotImplementedError(f"SQL storage reads by LFU, LRU or PRIORITY, not {strategy}")
        count = batch_size or self.batch_size
        if count is None or count < 1:
            raise ValueError(f"batch_size must be at least 1, not {count!r}")
        deadline = time.monotonic() + self._timeout
        while not self._is_closed():
            if (experiences := self._rows.read(count, order)) is not None:
                return experiences
            if time.monotonic() >= deadline:
                raise rt.Timeout(
                    f"{self._name} has fewer than {count} rows with a reward after "
                    f"{self._timeout:g} s"
                )
            time.sleep(_POLL_SECONDS)
        raise StopIteration
