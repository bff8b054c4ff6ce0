"""Tables as spreadsheets save them, gzipped files, and arrays that are read in pieces."""

import csv
import gzip
import io
import json
import os
import tracemalloc

import pytest

import rl_transport as rt
from rl_transport._tools.archive import json_array, text
from tests.archive.support import take_all

TABLE = 'id,prompt,answer\n007,"Say ""hé"",\nthen stop.",NA\n1e3, 01/02/2024 ,\n'
ROWS = [
    {"id": "007", "prompt": 'Say "hé",\nthen stop.', "answer": "NA"},
    {"id": "1e3", "prompt": " 01/02/2024 ", "answer": ""},
]


def with_delimiter(delimiter):
    return TABLE.replace(",", delimiter).replace(f'hé""{delimiter}', 'hé"",')


@pytest.fixture
def loaded(restored, tmp_path):
    def load(name, content, **options):
        data = content.encode() if isinstance(content, str) else content
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        count = rt.load(tmp_path / name, restored, **options)
        values = take_all(restored).values
        assert count == len(values)
        return values

    return load


def test_a_table_reads_the_same_however_it_was_saved(loaded):
    for name, content in [
        ("clean.csv", TABLE),
        ("packed.csv.gz", "\ufeff" + TABLE),
        ("UNENDED.CSV", TABLE.rstrip("\n")),
        ("windows.csv", "\ufeff" + TABLE.replace("\n", "\r\n").replace(",\r\nthen", ",\nthen")),
        ("mac.csv", TABLE.replace("\n", "\r").replace(",\rthen", ",\nthen")),
        ("semicolons.csv", with_delimiter(";")),
        ("declared.csv", "sep=;\n" + with_delimiter(";")),
        ("tabs.csv", with_delimiter("\t")),
        ("tabs.tsv", with_delimiter("\t")),
        ("gaps.csv", "\n,,\n" + TABLE.replace("NA\n", "NA\n\n,,\n") + " \n"),
        ("padded.csv", TABLE.replace("\n", ",,\n").replace(",,,\nthen", ",\nthen")),
    ]:
        assert loaded(name, content) == ROWS, name
    assert loaded("a.csv", TABLE.encode("utf-16"), encoding="utf-16") == ROWS
    assert loaded("a.csv", TABLE.encode("utf-8-sig"), encoding="utf-8") == ROWS


def test_cells_and_names_stay_what_they_are(loaded):
    assert loaded("a.csv", 'a, b\n1, "2, 3"\n') == [{"a": "1", "b": "2, 3"}]
    assert loaded("a.csv", '"a;b",c\n"x\r\ny",\\n\n') == [{"a;b": "x\r\ny", "c": "\\n"}]
    assert loaded("a.csv", ",rl_transport\n0,1\n") == [{"": "0", "rl_transport": "1"}]
    assert loaded("a.csv", "sep=,\nq\na;b\nc;d\n") == [{"q": "a;b"}, {"q": "c;d"}]
    assert loaded("a.csv", "q\na;b\nc\n") == [{"q": "a;b"}, {"q": "c"}]
    assert loaded("a.csv", "") == loaded("a.csv", "a,b\n") == []


@pytest.mark.parametrize(
    "rows",
    [
        [["prompt"], ["Fix: int x = 1;"], ["Fix: return y;"]],
        [["prompt", "P(a|b)"], ["x|y", "1"]],
        [["a;b", "c"], ["1;2", "3"]],
        [["P(a|b)"], ["0.5"]],
        [["word"], ["the"], ["word"]],
    ],
)
def test_what_the_csv_module_writes_is_loaded(loaded, rows):
    csv.writer(file := io.StringIO()).writerows(rows)
    header, *body = rows
    assert loaded("a.csv", file.getvalue()) == [dict(zip(header, row, strict=True)) for row in body]


def test_a_long_cell_loads_and_the_limit_of_the_csv_module_stays(loaded):
    limit = csv.field_size_limit()
    assert loaded("a.csv", "q\n" + "x" * 10**6) == [{"q": "x" * 10**6}]
    assert csv.field_size_limit() == limit < 10**6


def test_a_table_that_is_unclear_loads_nothing(loaded):
    for content, message in [
        ("Prompts\n\na,b\n1,2\n", "line 3 .* 2 cells, but the header has 1. Line 1 .* no title"),
        ("Prompts,\na,b\n1,2\n", "line 2 .* cell 2 is in a column with no name.* no title"),
        ("a,b,a\n1,2,3\n", "line 1 .* 2 columns 'a'"),
        ('a,b\n"1\n1",2\n3\n', "line 4 .* 1 cell, but"),
        ('a,b\n1,2\n3,"4\n5,6\n', "line 3 .* quoted cell does not end"),
        ('a,b\n"Hi" he said,2\n', "line 2 .* quoted cell does not end"),
        ("a,b\n1,2\n\ufeffa,b\n", "line 3 .* repeats the header"),
        ("a,b\n1,2\né,3\n".encode("cp1252"), "line 3 .* name its encoding"),
        ("a,b\n1,2".encode("utf-16-le"), "line 1 .* name its encoding"),
    ]:
        with pytest.raises(rt.CodecError, match=f"^{message}.*Nothing was loaded$"):
            loaded("a.csv", content)


def test_a_table_goes_on_from_a_line_and_skips_bad_rows(loaded):
    assert loaded("a.csv", TABLE + "short\n", start=3, skip_bad=True) == ROWS[1:]


def test_gzipped_json_loads(loaded, restored, tmp_path, background):
    lines = "".join(json.dumps(row) + "\n" for row in ROWS)
    assert loaded("a.jsonl.gz", lines) == loaded("a.json.gz", lines) == ROWS
    assert loaded("a.json.gz", json.dumps(ROWS, indent=1)) == ROWS
    os.mkfifo(pipe := tmp_path / "pipe.jsonl.gz")
    background(pipe.write_bytes, gzip.compress(lines.encode("utf-8-sig")) * 2)
    rt.load(pipe, restored)
    assert take_all(restored).values == ROWS * 2


def test_a_damaged_gzip_loads_nothing(restored, tmp_path):
    whole, path = gzip.compress(b"1\n" * 5000), tmp_path / "a.jsonl.gz"
    for data in [whole[:-4], whole[:-8] + bytes(8), whole[:10] + b"\xff" * 30, b"1\n2\n"]:
        path.write_bytes(data)
        with pytest.raises(rt.CodecError, match=r"cannot be unpacked.*Nothing was loaded$"):
            rt.load(path, restored)


@pytest.mark.parametrize(
    ("name", "opening", "filling"),
    [
        ("a.jsonl.gz", b"1\n", b"xx"),
        ("a.json.gz", b"[1,\n[", b"0,"),
        ("a.csv.gz", b'a\n"', b"x\n"),
        ("b.csv.gz", b"a\n", b'"\n",'),
    ],
)
def test_a_value_past_the_limit_is_refused_before_it_is_unpacked(
    restored, tmp_path, monkeypatch, name, opening, filling
):
    monkeypatch.setattr(text, "MAX_UNPACKED", 10_000)
    (tmp_path / name).write_bytes(gzip.compress(opening) + gzip.compress(filling * 2**20) * 50)
    tracemalloc.start()
    try:
        with pytest.raises(rt.CodecError, match=r"^line 2 .* more than 10,000 characters"):
            rt.load(tmp_path / name, restored)
        assert tracemalloc.get_traced_memory()[1] < 10 * 2**20
    finally:
        tracemalloc.stop()


def test_the_limit_is_for_each_value_and_only_where_it_is_gzipped(loaded, monkeypatch):
    monkeypatch.setattr(text, "MAX_UNPACKED", 100)
    assert loaded("a.json.gz", json.dumps(["x" * 50] * 20)) == ["x" * 50] * 20
    assert loaded("a.csv.gz", "a\n" + "x\n" * 200) == [{"a": "x"}] * 200
    assert loaded("a.jsonl", json.dumps("x" * 500)) == ["x" * 500]


def test_an_array_may_be_cut_anywhere(loaded, monkeypatch):
    values = [-12345678901234.5e-30, '😀 "\\' * 3, {"a": [True, None, -float("inf")]}, 10**15, []]
    for size in range(1, 40):
        monkeypatch.setattr(json_array, "_CHUNK", size)
        assert loaded("a.json", json.dumps(values, indent=size % 2 or None)) == values
        with pytest.raises(rt.CodecError, match=r"^line 3 .*Expecting value at column 14"):
            loaded("a.json", '[\n"a long first element",\n "second", 3,]')
