"""A trajectory buffer's snapshot as one Parquet file, with a row for each step."""

import base64
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]

from rl_transport._base.errors import CodecError
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._objects.trajectories.chunks import NO_VERSION, Ending
from rl_transport._objects.trajectories.fields import Field
from rl_transport._objects.trajectories.layout import Layout
from rl_transport._objects.trajectories.snapshots import Stretch
from rl_transport._tools.archive.parquet import format
from rl_transport._tools.archive.rows import BATCH_BYTES, Origin, Owner, in_batches

_LABELS = pa.schema(
    [
        *((name, pa.int64()) for name in ("_episode", "_step", "_worker", "_version")),
        ("_priority", pa.float64()),
        *((name, pa.bool_()) for name in ("_is_step", "_has_obs", "_terminated", "_truncated")),
        ("_environment", pa.int64()),
        ("_lacks", pa.list_(pa.field("element", pa.int32()))),
    ]
)
_LABELS_OF_0_2 = pa.schema(list(_LABELS)[:-2])
_MAY_BE_NULL = ("_worker", "_version")
_GROUP_STRETCHES = 4096
"""Each waiting stretch is several Python objects, which weigh more than a few small steps."""


def write_steps(
    path: Path,
    origin: Origin,
    settings: Mapping[str, Any],
    layout: Layout | None,
    stretches: Iterable[Stretch],
    fingerprint: str,
    loaded: Mapping[Owner, str],
) -> int:
    fields = layout.fields if layout else []
    encoded = base64.b64encode(layout.encoded).decode() if layout else None
    metadata = format.metadata_of(origin, settings, layout=encoded, fingerprint=fingerprint)
    schema = _schema(fields, _LABELS).with_metadata(metadata)
    count = 0
    with (
        format.replacing_snapshot(path, origin, loaded) as draft,
        format.writer_of(draft, schema) as writer,
    ):
        with_rows = (each for each in _with_endings_on_rows(stretches) if len(each.versions))
        for group in in_batches(with_rows, _size, _GROUP_STRETCHES):
            columns = [
                _to_arrow(field, np.concatenate([stretch.columns[number] for stretch in group]))
                for number, field in enumerate(fields)
            ]
            writer.write_table(pa.table([*columns, *_labels(group)], schema=schema))
            count += sum(stretch.steps for stretch in group)
    return count


class StepFile:
    """An open snapshot."""

    def __init__(self, file: pq.ParquetFile, title: str) -> None:
        self._file, self._title = file, title
        self.header = format.header_of(file, title)
        if self.header.get("kind") != "trajectories":
            raise CodecError(f"{title} is no snapshot of a TrajectoryBuffer")
        try:
            encoded = self.header["layout"]
            self.layout = None if encoded is None else Layout(base64.b64decode(encoded))
            self._fields = self.layout.fields if self.layout else []
            self._labels = _LABELS
            if file.schema_arrow.names[-1] == _LABELS_OF_0_2.names[-1]:
                self._labels = _LABELS_OF_0_2
            schema = _schema(self._fields, self._labels)
        except unless_interrupt(LookupError, TypeError, ValueError):
            raise CodecError(f"{title} is damaged: its layout cannot be read") from None
        if file.schema_arrow != schema:
            raise CodecError(f"{title} no longer has the columns that it was saved with")

    def stretches(self) -> Iterator[Stretch]:
        # Other programs may have joined the row groups that `write_steps` kept small.
        row_bytes = sum(field.size for field in self._fields) + 8 * len(_LABELS)
        size = max(1, 2 * BATCH_BYTES // row_bytes)
        groups = range(self._file.num_row_groups)
        for batch in (b for group in groups for b in self._file.iter_batches(size, [group])):
            try:
                yield from self._cut(pa.Table.from_batches([batch]))
            except unless_interrupt(ValueError) as error:
                raise CodecError(f"{self._title} is damaged: {error}") from None

    def _cut(self, table: pa.Table) -> Iterator[Stretch]:
        for name in table.column_names:
            if table[name].null_count and name not in _MAY_BE_NULL:
                raise ValueError(f"its column {name!r} has gaps")
        columns = [_from_arrow(field, table[n]) for n, field in enumerate(self._fields)]
        episodes, indices, priorities, is_step = (
            table[name].to_numpy() for name in ("_episode", "_step", "_priority", "_is_step")
        )
        versions = table["_version"].fill_null(NO_VERSION).to_numpy()
        endings = (
            table["_terminated"].to_numpy() * int(Ending.TERMINATED)
            + table["_truncated"].to_numpy() * int(Ending.TRUNCATED)
            + ~is_step * int(Ending.HAS_LAST)
            + (~is_step & table["_has_obs"].to_numpy()) * int(Ending.HAS_LAST_OBS)
        )
        # Release 0.2 did not save which episodes followed each other.
        is_current = self._labels is _LABELS
        environments = table["_environment"].to_numpy() if is_current else episodes
        breaks = np.flatnonzero(np.diff(episodes) | (np.diff(indices) - 1) | endings[:-1]) + 1
        for start, end in itertools.pairwise(
            [0, *breaks.tolist(), len(table)] if len(table) else []
        ):
            yield Stretch(
                int(episodes[start]),
                int(indices[start]),
                end - start - (not is_step[end - 1]),
                Ending(int(endings[end - 1])),
                table["_worker"][start].as_py(),
                [column[start:end] for column in columns],
                priorities[start:end],
                versions[start:end],
                int(environments[start]),
                tuple(table["_lacks"][end - 1].as_py())
                if is_current and not is_step[end - 1]
                else (),
            )


def _with_endings_on_rows(stretches: Iterable[Stretch]) -> Iterator[Stretch]:
    """An ending may come later without a row, so an open episode's newest row waits for it."""
    waiting: dict[int, Stretch] = {}
    for stretch in stretches:
        has_rows, newest = len(stretch.versions), waiting.pop(stretch.episode, None)
        if newest is not None:
            yield newest if has_rows else newest._replace(ending=stretch.ending)
        if has_rows and stretch.ending:
            yield stretch
        elif has_rows:
            yield _part(stretch, 0, stretch.steps - 1)
            newest = _part(stretch, stretch.steps - 1, stretch.steps)
            # A view would keep its whole chunk in memory.
            waiting[stretch.episode] = newest._replace(columns=[c.copy() for c in newest.columns])
    yield from waiting.values()


def _part(stretch: Stretch, start: int, end: int) -> Stretch:
    return stretch._replace(
        first=stretch.first + start,
        steps=end - start,
        columns=[column[start:end] for column in stretch.columns],
        priorities=stretch.priorities[start:end],
        versions=stretch.versions[start:end],
    )


def _size(stretch: Stretch) -> int:
    labels = len(stretch.versions) * 8 * len(_LABELS)
    return labels + sum(column.nbytes for column in stretch.columns)


def _labels(group: list[Stretch]) -> list[pa.Array]:
    counts = np.array([len(stretch.versions) for stretch in group])
    ends, owners = counts.cumsum(), np.repeat(np.arange(len(group)), counts)
    firsts = np.array([stretch.first for stretch in group])
    endings = np.zeros(ends[-1], np.int64)
    endings[ends - 1] = [stretch.ending for stretch in group]
    is_step = endings & int(Ending.HAS_LAST) == 0
    versions = np.concatenate([stretch.versions for stretch in group])
    lacks = pa.array([(), *(stretch.lacks for stretch in group)], _LABELS.field("_lacks").type)
    return [
        pa.array([stretch.episode for stretch in group], pa.int64()).take(owners),
        pa.array(np.arange(ends[-1]) + (firsts - (ends - counts))[owners]),
        pa.array([stretch.worker for stretch in group], pa.int64()).take(owners),
        pa.array(versions, mask=versions == NO_VERSION),
        pa.array(np.concatenate([stretch.priorities for stretch in group])),
        pa.array(is_step),
        pa.array(is_step | (endings & int(Ending.HAS_LAST_OBS) != 0)),
        pa.array(endings & int(Ending.TERMINATED) != 0),
        pa.array(endings & int(Ending.TRUNCATED) != 0),
        pa.array([stretch.environment for stretch in group], pa.int64()).take(owners),
        lacks.take(np.where(is_step, 0, owners + 1)),
    ]


def _is_binary(field: Field) -> bool:
    """Frames would be slow as lists, and Parquet has no type for the others."""
    is_image = field.dtype == "uint8" and len(field.shape) > 1
    is_odd = not field.is_native or field.storage.kind == "c" or not field.size
    return bool(field.rows_in_a_block) or is_image or is_odd


def _schema(fields: list[Field], labels: pa.Schema) -> pa.Schema:
    types: dict[str, pa.DataType] = {}
    for field in fields:
        name = ".".join(map(str, field.path))
        while name in types or name in labels.names:
            name += "_"
        types[name] = _to_arrow(field, np.empty((0, *field.shape), field.storage)).type
    return pa.schema([*types.items(), *labels])


def _to_arrow(field: Field, rows: Any) -> pa.Array:
    flat = np.ascontiguousarray(rows).reshape(-1)
    if _is_binary(field):
        offsets = (np.arange(len(rows) + 1) * field.size).astype(np.int32)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(flat.view(np.uint8))]
        return pa.Array.from_buffers(pa.binary(), len(rows), buffers)
    column = pa.array(flat)
    for length in reversed(field.shape):
        column = pa.FixedSizeListArray.from_arrays(column, length)
    return column


def _from_arrow(field: Field, chunks: pa.ChunkedArray) -> Any:
    column = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    shape = (len(column), *field.shape)
    if _is_binary(field):
        _, ends, data = column.buffers()
        offsets = np.frombuffer(ends, np.int32, len(column) + 1, 4 * column.offset)
        if (np.diff(offsets) != field.size).any():
            raise ValueError(f"a row of {field.shown()} does not have {field.size} bytes")
        return np.frombuffer(data, field.storage, math.prod(shape), offsets[0]).reshape(shape)
    for _ in field.shape:
        column = column.flatten()
    if column.null_count:
        raise ValueError(f"a row of {field.shown()} has gaps")
    return column.to_numpy(zero_copy_only=False).reshape(shape)
