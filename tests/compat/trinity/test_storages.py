import contextlib
import json
import sqlite3
from types import SimpleNamespace

import numpy as np
import pytest

import rl_transport as rt
from rl_transport.compat import trinity
from rl_transport.compat.trinity import DBWrapper, FileWrapper
from tests.compat.trinity.stand_ins import group, letters


@pytest.fixture
def sql(tmp_path):
    def execute(statement):
        with contextlib.closing(sqlite3.connect(tmp_path / "buffer.db")) as database, database:
            return database.execute(statement).fetchall()

    return execute


def test_rows_are_read_in_each_order_and_stay(make, sql):
    table = make(DBWrapper, train_batch_size=2)
    table.write(group("abc") + group("d", reward=None))
    assert letters(table.read()) == "cb"
    assert letters(table.read(2, SimpleNamespace(value="lfu"))) == "ac"
    assert letters(table.read(1, "LRU")) == "c"
    sql("UPDATE buffer SET priority = 2 WHERE prompt = 'a'")
    batch = table.read(2, "priority")
    assert letters(batch) == "ac"
    assert batch[0].tokens.tolist() == [0, 1, 2, 3]
    assert sql("SELECT prompt, response, reward, consumed FROM buffer") == [
        ("a", "réponse", 1.0, 2),
        ("b", "réponse", 1.0, 1),
        ("c", "réponse", 1.0, 4),
        ("d", "réponse", None, 0),
    ]
    with pytest.raises(NotImplementedError, match="fifo"):
        table.read(1, "fifo")


def test_a_read_waits_for_different_rows(make, sql, background):
    table = make(DBWrapper)
    table.write(group("a"))
    with pytest.raises(TimeoutError, match="fewer than 2 rows"):
        make(DBWrapper, max_read_timeout=0.1).read(2)
    assert sql("SELECT consumed FROM buffer") == [(0,)]
    reading = background(table.read, 2)
    table.write(group("b"))
    assert letters(reading.result()) == "ba"


def test_concurrent_readers_count_every_read(make, sql, background):
    table = make(DBWrapper)
    table.write(group("abcdefgh"))
    reads = [background(table.read, 2) for _ in range(4)]
    assert sorted("".join(letters(read.result()) for read in reads)) == list("abcdefgh")


def test_a_write_is_all_or_nothing(make, sql):
    table = make(DBWrapper)
    sql("CREATE UNIQUE INDEX once ON buffer (prompt)")
    with pytest.raises(Exception, match="UNIQUE"):
        table.write(group("aba"))
    assert sql("SELECT * FROM buffer") == []


def test_any_text_is_a_name_or_a_prompt(make, tmp_path):
    table = make(DBWrapper, name='a"; DROP --', path=f"sqlite:///{tmp_path}/new/folder.db")
    table.write(group(["'); --\0"]))
    assert letters(table.read(1)) == "'); --\0"


def test_a_pickled_row_needs_permission(make, server, run_name):
    careful = make(DBWrapper, wrap_in_ray=False)
    trinity.install(server.url, run_name, allow_pickle=True)
    trusting = make(DBWrapper, wrap_in_ray=False)
    trusting.write([SimpleNamespace(prompt_text="a", reward=1)])
    assert letters(trusting.read(1)) == "a"
    with pytest.raises(rt.CodecError, match="allow_pickle"):
        careful.read(1)


def test_named_wrappers_share_their_count_and_plain_ones_do_not(make):
    first, second = make(DBWrapper.get_wrapper), make(DBWrapper.get_wrapper)
    plain = make(DBWrapper.get_wrapper, wrap_in_ray=False)
    plain.write(group("a"))
    assert [first.acquire.remote().result(), second.acquire.remote().result()] == [1, 2]
    assert [first.release.remote().result(), first.release.remote().result()] == [1, 0]
    with pytest.raises(StopIteration):
        second.read.remote(1)
    assert letters(plain.read(1)) == "a"
    assert [plain.acquire(), plain.release()] == [1, 0]
    with pytest.raises(StopIteration):
        plain.read(1)


def test_a_file_gets_a_line_for_each_value(make, tmp_path):
    path = tmp_path / "new" / "log.json"
    file = make(FileWrapper, path=str(path))
    file.write(group("a"))
    make(FileWrapper, path=str(path)).write([{"reward": np.float32(0.5)}, "half \ud83d"])
    text = path.read_text("utf-8")
    assert "réponse" in text
    assert list(map(json.loads, text.splitlines())) == [
        {"prompt_text": "a", "response_text": "réponse"},
        {"reward": 0.5},
        "half \ud83d",
    ]
    with pytest.raises(TypeError, match="set"):
        file.write(["half of a write", set()])
    assert [file.acquire(), file.release()] == [1, 0]
    with pytest.raises(rt.Finished):
        file.write(["late"])
    assert path.read_text("utf-8") == text


def test_a_file_is_json_and_only_written(make):
    with pytest.raises(ValueError, match=r"log\.csv"):
        make(FileWrapper, path="log.csv")
    with pytest.raises(NotImplementedError):
        make(FileWrapper).read()
