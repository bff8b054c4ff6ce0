"""Files as people save them, bad lines, and loads that end halfway."""

import os
import signal

import numpy as np
import pytest

import rl_transport as rt
from tests.archive.support import take_all
from tests.support import eventually

TEXT = '{"prompt": "naïve \u2028 😀", "n": 1}\n[2]\n"three"\n'
PARSED = [{"prompt": "naïve \u2028 😀", "n": 1}, [2], "three"]


def numbered(path, count):
    path.write_text("".join(f"{n}\n" for n in range(1, count + 1)))


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (TEXT.encode(), None),
        (TEXT.encode("utf-8-sig"), None),
        (TEXT.replace("\n", "\r\n").encode(), None),
        (TEXT.replace("\n", "\r").encode(), None),
        (("\n" + TEXT.replace("\n", " \n\n\t\n")).encode(), None),
        (TEXT.rstrip().encode(), None),
        (TEXT.encode("utf-16"), "utf-16"),
    ],
    ids=["clean", "bom", "crlf", "cr", "blanks", "unended", "utf-16"],
)
def test_anyones_file_loads(restored, path, content, encoding):
    path.write_bytes(content)
    assert rt.load(path, restored, encoding=encoding) == 3
    assert take_all(restored).values == PARSED


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (TEXT.encode("utf-16"), 1),
        (TEXT.encode("utf-16-le"), 1),
        (b'{"a": 1}\n'.decode().encode("utf-16-be"), 1),
        (b"1\r\n" * 9000 + '"é"\r\n'.encode("cp1252"), 9001),
    ],
    ids=["utf-16", "utf-16-le", "utf-16-be", "cp1252"],
)
def test_another_encoding_is_asked_for(restored, path, content, line):
    path.write_bytes(content)
    with pytest.raises(rt.CodecError, match=f"^line {line} of .*name its encoding.*Nothing was"):
        rt.load(path, restored)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("{'a': 1}", "not JSON .* column 2"),
        ('{"a": 1} {"a": 2}', "not JSON"),
        ("[" * 100_000, "nested too deeply"),
        ("[" * 2000 + "]" * 2000, "nested"),
        ('{"rl_transport": 1}', "neither a value nor a frame"),
        ('{"rl_transport": 1, "value": 1, "version": "3"}', "version must be an integer"),
        ('{"rl_transport": 1, "value": 1, "priority": NaN}', "priority"),
        ('{"rl_transport": 1, "frame": "?"}', "not base64"),
        ('{"rl_transport": 1, "frame": "AAAA"}', "frame is malformed"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_line_is_named_and_nothing_is_loaded(restored, path, caplog, line, reason):
    path.write_text("1\n" * 1100 + f"\n{line}\n2\n")
    with pytest.raises(rt.CodecError, match=f"^line 1102 of .*{reason}.*Nothing was loaded$"):
        rt.load(path, restored)
    assert restored.stats()["produced"] == 0
    assert rt.load(path, restored, skip_bad=True, start=1100) == 2
    assert caplog.text.count("skipped line 1102") == 1


def test_an_archive_that_went_through_a_data_frame_loads(restored, path):
    path.write_text('{"rl_transport": 1, "worker": 2.0, "version": 3.0, "value": 4, "frame": null}')
    rt.load(path, restored)
    (item,) = take_all(restored)
    assert (item.worker, item.version, item.value) == (2, 3, 4)


def test_a_load_that_runs_out_of_room_says_where_to_go_on(run, target):
    source = rt.Queue(run, "rollouts")
    source.put_many(range(8))
    rt.archive(source, target, drain=True)
    small = rt.Queue(run, "small", max_items=5)
    with pytest.raises(rt.Timeout, match=r"Loaded 5 items, through \w+ 5; to go on, start at 6$"):
        rt.load(target, small, timeout=0.1)
    first = take_all(small).values
    assert rt.load(target, small, start=6) == 3
    assert first + take_all(small).values == list(range(8))


def test_a_pipe_is_read_once_and_says_what_was_loaded(restored, path, background):
    os.mkfifo(path)
    background(path.write_text, "1\n" * 1200 + "oops\n")
    with pytest.raises(rt.CodecError, match=r"line 1201 .* Loaded 1000 items, through line 1000"):
        rt.load(path, restored)
    assert restored.stats()["items"] == 1000


def test_loading_into_the_archived_queue_ends(run, path, background):
    queue = rt.Queue(run, "rollouts", max_items=500)
    archived = background(rt.archive, queue, path, consume=True)
    queue.put_many(np.zeros(1) for _ in range(1500))
    eventually(lambda: queue.stats()["bytes"] == 0)
    assert rt.load(path, queue) == 1500
    queue.finish()
    assert archived.result(60) == 3000


def test_an_interrupted_command_says_where_to_go_on(run, path, command):
    small = rt.Queue(run, "small", max_items=3)
    numbered(path, 5)
    loader = command("load", path, "small", "--finish")
    eventually(lambda: small.stats()["items"] == 3, 60)
    loader.process.send_signal(signal.SIGINT)
    loader.ends(130)
    assert "Loaded 3 items, through line 3; to go on, start at 4" in loader.errors
    assert not small.stats()["finished"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('\ufeff\r\n[\r\n  {"a": 1},\r\n  "é"\r\n]\r\n', [{"a": 1}, "é"]),
        ("[1, [2]]", [1, [2]]),
        ("[]", []),
        ("[1]\n[2]\n", [[1], [2]]),
        ('{"a": 1}\n{"a": 2}\n', [{"a": 1}, {"a": 2}]),
    ],
)
def test_a_json_file_is_one_array_or_lines(restored, tmp_path, text, expected):
    (path := tmp_path / "prompts.json").write_bytes(text.encode())
    assert rt.load(path, restored) == len(expected)
    assert take_all(restored).values == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", "[\n1,\n2\n", "^line 4 of .*not JSON"),
        ("a.json", "[\n1\n]\n[2]", "^line 4 of .*Extra data"),
        ("a.json", '[1, {"rl_transport": 1}]', "^element 2 of"),
        ("a.jsonl", "[\n1\n]", "one array must end in .json"),
    ],
)
def test_a_bad_array_loads_nothing(restored, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(rt.CodecError, match=f"{message}.*Nothing was loaded$"):
        rt.load(tmp_path / name, restored)
