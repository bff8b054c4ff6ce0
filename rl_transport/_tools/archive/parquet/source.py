"""Reading items from a Parquet file or a folder of them, whoever wrote those."""

import datetime
import functools
import json
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa  # type: ignore[import-untyped]

from rl_transport._base.errors import CodecError
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._base.text import shown
from rl_transport._tools.archive.parquet import format, items
from rl_transport._tools.archive.rows import Entry, Loadable, checked_labels
from rl_transport._values.codec import encode

Converter = Callable[[Any], Any]


class ParquetSource:
    """Reads the rows of a Parquet file, or of a folder of them."""

    unit = "row"
    is_repeatable = True

    def __init__(self, path: Path) -> None:
        self.title = shown(str(path))
        self._files = format.files_in(path) if path.is_dir() else [path]

    def entries(self, start: int) -> Iterator[Entry]:
        if not self._files:
            raise CodecError(f"the folder {self.title} has no .parquet files directly in it")
        number = 0
        for path in self._files:
            with format.opened(path) as file:
                title = shown(str(path))
                header = format.header_of(file, title)
                if header.get("kind") == "trajectories":
                    raise CodecError(
                        f"{title} holds steps, which load only into a TrajectoryBuffer"
                    )
                for name, count in Counter(file.schema_arrow.names).items():
                    if count > 1:
                        raise CodecError(f"{title} has {count} columns named {name!r}")
                if header:
                    yield 0, functools.partial(Loadable.of_settings, header)
                if number + file.metadata.num_rows < start:
                    number += file.metadata.num_rows
                    continue
                schema = file.schema_arrow
                labels = [name for name in schema.names if name in items.LABELS.names]
                is_archive = items.MARK in labels
                convert = _converter_for(pa.struct(schema))
                read = _archived if is_archive else functools.partial(_foreign, convert)
                for batch in file.batches(labels if is_archive else None):
                    for record in _records(batch):
                        number += 1
                        if number >= start:
                            yield number, functools.partial(_loadable, read, record)

    def close(self) -> None:
        pass


def _records(batch: pa.RecordBatch) -> list[Any]:
    """Each row as a dict, or as the error that says why Python cannot hold it."""
    try:
        return list(batch.to_pylist())
    except unless_interrupt(OverflowError, ValueError) as error:
        if len(batch) == 1:
            return [error]
        return [_records(batch.slice(row, 1))[0] for row in range(len(batch))]


def _loadable(read: Callable[[Any], Loadable], record: dict[str, Any] | Exception) -> Loadable:
    if isinstance(record, Exception):
        raise ValueError(str(record))
    return read(record)


def _foreign(convert: Converter | None, record: dict[str, Any]) -> Loadable:
    return Loadable(encode(convert(record) if convert else record), {})


def _archived(record: dict[str, Any]) -> Loadable:
    if not isinstance(record.get("_frame"), bytes):
        raise ValueError(f"it has no _frame. To load the other columns, drop {items.MARK} as well")
    labels = {name.removeprefix("_"): value for name, value in record.items()}
    return Loadable.of(record["_frame"], checked_labels(record[items.MARK], labels))


def _converter_for(kind: pa.DataType, name: str = "") -> Converter | None:
    """Turns what `to_pylist` gives into what JSON would have. None if it can be sent as it is."""
    convert = _converter(kind, name)
    return convert and (lambda value: None if value is None else convert(value))


def _converter(kind: pa.DataType, name: str) -> Converter | None:
    if isinstance(kind, pa.JsonType):
        return functools.partial(_parsed, name)
    if isinstance(kind, pa.UuidType):
        return str
    if isinstance(kind, pa.BaseExtensionType):
        return _converter(kind.storage_type, name)
    if pa.types.is_map(kind):
        key, item = (_converter_for(each, name) for each in (kind.key_type, kind.item_type))
        if kind.key_type.num_fields:  # such keys cannot be those of a dict
            return lambda pairs: _pairs(key, item, pairs)
        return lambda pairs: _dict(name, _pairs(key, item, pairs))
    if pa.types.is_struct(kind):
        found = {field.name: _converter_for(field.type, name or field.name) for field in kind}
        fields = {field: convert for field, convert in found.items() if convert}
        return functools.partial(_struct, fields) if fields else None
    if pa.types.is_dictionary(kind):
        return _converter(kind.value_type, name)
    if kind.num_fields:
        element = _converter_for(kind.value_type, name)
        return element and (lambda values: list(map(element, values)))
    return _text if pa.types.is_temporal(kind) or pa.types.is_decimal(kind) else None


def _parsed(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"its JSON column {name!r} holds something else ({error})") from None


def _pairs(key: Converter | None, item: Converter | None, pairs: list[Any]) -> list[Any]:
    return [(key(k) if key else k, item(v) if item else v) for k, v in pairs]


def _dict(name: str, pairs: list[Any]) -> dict[Any, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"a map in its column {name!r} has the same key twice")
    return found


def _struct(fields: dict[str, Converter], value: dict[str, Any]) -> dict[str, Any]:
    return value | {name: convert(value[name]) for name, convert in fields.items()}


def _text(value: Any) -> str:
    """A frame lacks these types."""
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)
