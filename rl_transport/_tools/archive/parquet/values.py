"""Turning what Arrow reads from anyone's Parquet into the values that JSON would have given."""

import datetime
import functools
import json
from collections.abc import Callable
from typing import Any

import pyarrow as pa  # type: ignore[import-untyped]

Converter = Callable[[Any], Any]


def converter_for(kind: pa.DataType, name: str = "") -> Converter | None:
    """For a value of this type, as `to_pylist` gives it. None if it can be sent as it is."""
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
        key, item = (converter_for(each, name) for each in (kind.key_type, kind.item_type))
        if kind.key_type.num_fields:  # such keys cannot be those of a dict
            return lambda pairs: _pairs(key, item, pairs)
        return lambda pairs: _dict(name, _pairs(key, item, pairs))
    if pa.types.is_struct(kind):
        found = {field.name: converter_for(field.type, name or field.name) for field in kind}
        fields = {field: convert for field, convert in found.items() if convert}
        return functools.partial(_struct, fields) if fields else None
    if pa.types.is_dictionary(kind):
        return _converter(kind.value_type, name)
    if kind.num_fields:
        element = converter_for(kind.value_type, name)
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
