"""A snapshot brings its buffer's settings, and never overrules the user or evicts their data."""

import os

import pytest

import rl_transport as rt
from tests.archive.support import query, settings_of

SAVED = {"sampler": "prioritized", "exponent": 0.5, "max_items": 50, "evict": "lowest"}


@pytest.fixture
def saved(run):
    buffer = rt.ReplayBuffer(run, "saved", **SAVED)
    buffer.add_many(range(20), priorities=[4] + [0] * 19)
    buffer.configure(samples_per_insert=2, slack=4)
    return buffer


@pytest.mark.parametrize("target", ["jsonl", "sqlite", "postgres", "parquet"], indirect=True)
def test_every_kind_restores_them(run, saved, target, invoke, caplog):
    rt.archive(saved, target)
    assert invoke("load", target, "copy", "--replay", "--timeout=20").output == "Loaded 20 items.\n"
    assert settings_of(run, "copy") == settings_of(run, "saved")
    assert rt.ReplayBuffer(run, "copy").sample(3, timeout=20).values == [0] * 3

    saved.clear()
    saved.configure(max_items=9)
    assert rt.archive(saved, target) == rt.load(target, rt.ReplayBuffer(run, "empty")) == 0
    assert settings_of(run, "empty") == settings_of(run, "saved")
    assert not caplog.text


def test_named_settings_win(run, saved, path, caplog):
    rt.archive(saved, path)
    rt.load(path, rt.ReplayBuffer(run, "copy", max_items=None, samples_per_insert=None))
    named = {"max_items": None, "samples_per_insert": None}
    assert settings_of(run, "copy") == settings_of(run, "saved") | named
    assert "keeps its own max_items=None, samples_per_insert=None; the snap" in caplog.text
    assert "has max_items=50, samples_per_insert=2.0" in caplog.text


def test_a_buffer_with_data_keeps_all_its_own(run, saved, path, caplog):
    rt.archive(saved, path)
    used = rt.ReplayBuffer(run, "used")
    used.add_many(range(100))
    before = settings_of(run, "used")
    assert rt.load(path, used) == 20
    assert (settings_of(run, "used"), used.stats()["items"]) == (before, 120)
    assert "sampler='uniform'" in caplog.text


def test_settings_that_cannot_go_together_load_nothing(run, saved, path):
    rt.archive(saved, path)
    with pytest.raises(rt.ConfigMismatch, match=r"min_items is above max_items.*Nothing was"):
        rt.load(path, rt.ReplayBuffer(run, "copy", min_items=60))
    assert settings_of(run, "copy")["sampler"] == "uniform"


def test_a_bad_line_leaves_them_alone(run, saved, path):
    rt.archive(saved, path)
    whole, copy = path.read_text(), rt.ReplayBuffer(run, "copy")
    for text, message in [(whole + "oops\n", "line 21"), (whole.replace("lowest", "x"), "evict")]:
        path.write_text(text)
        with pytest.raises(rt.CodecError, match=message):
            rt.load(path, copy)
    assert settings_of(run, "copy")["sampler"] == "uniform"


def test_a_load_that_is_taken_up_again_ends_with_all_of_them(run, saved, path, background):
    rt.archive(saved, path)
    copy = rt.ReplayBuffer(run, "copy", **SAVED)
    copy.add(0)
    assert rt.load(path, copy, start=2, timeout=20) == 19
    os.mkfifo(pipe := path.with_name("pipe"))
    background(pipe.write_text, path.read_text())
    assert rt.load(pipe, rt.ReplayBuffer(run, "piped"), timeout=20) == 20
    assert settings_of(run, "copy") == settings_of(run, "piped") == settings_of(run, "saved")


def test_of_several_snapshots_one_must_be_chosen(run, saved, tmp_path, caplog):
    target = str(tmp_path / "both.sqlite")
    rt.archive(saved, target)
    rt.archive(rt.ReplayBuffer(run, "other"), target)
    rt.load(target, rt.ReplayBuffer(run, "mixed"))
    assert "different settings" in caplog.text
    rt.load(target, rt.ReplayBuffer(run, "chosen"), from_name="saved")
    assert settings_of(run, "mixed") == settings_of(run, "other")
    assert settings_of(run, "chosen") == settings_of(run, "saved")


def test_a_database_without_settings_loads(run, saved, tmp_path):
    target = str(tmp_path / "old.sqlite")
    rt.archive(saved, target)
    query(target, "DROP TABLE rl_transport_settings")
    assert rt.load(target, rt.ReplayBuffer(run, "copy")) == 20
