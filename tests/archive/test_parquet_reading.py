"""Parquet that others wrote: its types, and files that unpack to far more than they state."""

import datetime
import decimal
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rl_transport as rt
from rl_transport._tools.archive.parquet import batches, format
from tests.archive.support import take_all

MAP = pa.map_(pa.string(), pa.string())
LARGE = 2**16


@pytest.fixture
def path(tmp_path):
    return tmp_path / "prompts.parquet"


@pytest.mark.parametrize("store_schema", [True, False])
def test_json_and_maps_arrive_as_dicts(restored, path, store_schema):
    texts = pa.array(['{"a": [1]}', '"007"', None], pa.json_())
    day = datetime.date(2024, 2, 1)
    columns = {
        "tools": (pa.ListArray.from_arrays([0, 3], texts), [{"a": [1]}, "007", None]),
        "info": (pa.StructArray.from_arrays([texts[:1]], ["j"]), {"j": {"a": [1]}}),
        "named": (pa.MapArray.from_arrays([0, 1], ["k"], texts[:1]), {"k": {"a": [1]}}),
        "maps": (pa.array([[{"k": "4"}, {}, None]], pa.list_(MAP)), [{"k": "4"}, {}, None]),
        "by_day": (pa.array([[(day, 1)]], pa.map_(pa.date32(), pa.int8())), {"2024-02-01": 1}),
        "text": (pa.array(['{"a": 1}']), '{"a": 1}'),
        "price": (pa.array([decimal.Decimal("1.50")]), "1.50"),
        "id": (pa.array([bytes(16)], pa.uuid()), str(uuid.UUID(int=0))),
    }
    table = pa.table({name: column for name, (column, _) in columns.items()})
    pq.write_table(table, path, store_schema=store_schema)
    rt.load(path, restored)
    assert take_all(restored).values == [{name: value for name, (_, value) in columns.items()}]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pa.array(["1", "{'a'"], pa.json_()), "JSON column 'c' holds something else"),
        (pa.array([[], [("k", "1"), ("k", "2")]], MAP), "column 'c' has the same key twice"),
    ],
)
def test_a_cell_that_breaks_its_type_is_named(restored, path, column, message):
    pq.write_table(pa.table({"c": column}), path)
    with pytest.raises(rt.CodecError, match=f"^row 2 of .*{message}"):
        rt.load(path, restored)
    assert rt.load(path, restored, skip_bad=True) == 1


SHARED = [b"small"] * 500 + [b"x" * LARGE] * 100
DELTA = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}


@pytest.mark.parametrize(
    ("values", "kind", "options"),
    [
        (SHARED, pa.binary(), {}),
        (SHARED, pa.large_binary(), {}),
        (SHARED, pa.dictionary(pa.int32(), pa.binary()), {}),
        (SHARED, pa.binary(), {"use_dictionary": False}),
        (SHARED, pa.binary(), DELTA),
        ([None, *SHARED], pa.binary(), {}),
        (SHARED[500:], pa.binary(LARGE), {}),
        ([[{"image": value}] for value in SHARED], None, {}),
        ([[]] * 500 + [[0] * (LARGE // 8)] * 100, None, {}),
    ],
    ids=["shared", "large", "category", "plain", "delta", "gap", "fixed", "nested", "runs"],
)
def test_batches_stay_small_once_unpacked(path, monkeypatch, values, kind, options):
    monkeypatch.setattr(batches, "BATCH_BYTES", 2 * LARGE)
    monkeypatch.setattr(batches, "_WORST_BATCH_BYTES", 16 * LARGE)
    pq.write_table(pa.table({"c": pa.array(values, kind)}), path, compression="zstd", **options)
    with format.opened(path) as file:
        found = [batch["c"].to_pylist() for batch in file.batches()]
    assert [value for batch in found for value in batch] == values
    assert max(pa.array(batch).nbytes for batch in found) < 4 * LARGE


def test_small_rows_are_read_many_at_a_time(path):
    rows = [{"n": n, "chat": [{"content": f"{n}?" * 20}], "answer": str(n)} for n in range(3000)]
    pq.write_table(pa.Table.from_pylist(rows), path)
    with format.opened(path) as file:
        assert [len(batch) for batch in file.batches()] == [1000] * 3


def test_a_list_past_the_limit_is_refused_before_it_is_unpacked(restored, path, monkeypatch):
    def write(indices):
        images = pa.DictionaryArray.from_arrays(indices, pa.array([b"x" * 2**20, b"y"]))
        column = pa.ListArray.from_arrays([0, len(indices)], images)
        pq.write_table(
            pa.table({"c": column}),
            path,
            store_schema=False,
            write_statistics=False,
            dictionary_pagesize_limit=2**22,
        )

    write([0] + [1] * 3000)
    assert rt.load(path, restored) == 1
    write([0] * 3000)
    with pytest.raises(rt.CodecError, match=r"a row of 'c.* limit of 2 GiB. Nothing was loaded"):
        rt.load(path, restored)
    monkeypatch.setattr(batches, "_MAX_LIST_BYTES", 1000)
    pq.write_table(pa.table({"c": [np.zeros(200, np.int64)]}), path)
    with pytest.raises(rt.CodecError, match="unpacks to more than the limit"):
        rt.load(path, restored)
