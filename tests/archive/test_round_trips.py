"""What goes into an archive comes back bit for bit, and can be queried while it is there."""

import dataclasses
import json
from collections import OrderedDict
from fractions import Fraction

import numpy as np
import pytest
import torch

import rl_transport as rt
from tests.archive.support import query, records, take_all, values
from tests.codec.compare import fingerprint

VALUES = [
    {
        "reward": 1.5,
        "response": "naïve \u2028 \0 😀'; --",
        "tokens": [1, 2],
        "more": {"z": 1, "a": -0.0},
    },
    {"pixels": np.arange(300_000, dtype=np.uint16).reshape(3, -1), "reward": np.float32(0.1)},
    {"nan": float("nan"), "huge": 10**5000, "lone": "\ud800", 7: b"\xff", "pair": (1, 2)},
    OrderedDict(b=np.array([np.nan, -0.0], ">f8"), a=np.zeros((0, 2), [("x", "i1")])),
    {"logits": torch.linspace(0, 1, 7, dtype=torch.bfloat16), "mask": torch.ones(3, dtype=bool)},
    {"rl_transport": 9, "frame": "not one"},
    "\ud83d\ude00",
    None,
    1e300,
]


def test_values_and_labels_come_back_exactly(queue, restored, target):
    for index, value in enumerate(VALUES):
        queue.put(value, worker=index % 3 or None, version=index - 1)
    assert rt.archive(queue, target, drain=True) == len(VALUES)
    assert rt.load(target, restored) == len(VALUES)
    for index, item in enumerate(take_all(restored)):
        assert fingerprint(item.value) == fingerprint(VALUES[index])
        assert (item.worker, item.version) == (index % 3 or None, index - 1)


def test_top_level_numbers_and_strings_are_queryable(queue, target):
    scalars = {"reward": np.float32(0.5), "response": "é" * 2000, "won": np.True_, "n": np.array(3)}
    tensors = {"kl": torch.tensor(0.25), "loss": torch.tensor(-2.0, dtype=torch.bfloat16)}
    queue.put({"obs": torch.ones(5), **scalars, **tensors, "bad": np.inf}, worker=2, version=7)
    queue.put({"reward": -1.0, "response": "no"})
    rt.archive(queue, target, drain=True)
    first = records(target)[0]
    assert [first[name] for name in ("key", "worker", "version", "name")] == [1, 2, 7, "rollouts"]
    assert first["value"] == {**scalars, "kl": 0.25, "loss": -2.0, "bad": None}
    if not target.endswith(".jsonl"):
        found = "SELECT key FROM rl_transport_archive WHERE CAST(value->>'reward' AS float) < 0"
        assert query(target, found) == [{"key": 2}]


def test_every_torch_dtype_is_measured_right(queue, path):
    dtypes = {d for name, d in vars(torch).items() if isinstance(d, torch.dtype) and name[0] != "q"}
    for dtype in dtypes:
        queue.put({"tensor": torch.zeros(48, dtype=torch.uint8).view(dtype), "after": "x" * 2000})
    rt.archive(queue, path, drain=True)
    assert values(path) == [{"after": "x" * 2000}] * len(dtypes)


def test_plain_values_stand_in_a_file_as_they_are(queue, path):
    queue.put(VALUES[0])
    rt.archive(queue, path, drain=True)
    (record,) = records(path)
    assert (record["rl_transport"], record["value"]) == (1, VALUES[0])
    assert "frame" not in record


@dataclasses.dataclass
class Sample:
    reward: float
    tokens: np.ndarray


def test_the_commands_need_not_know_the_writers_classes(queue, restored, path, command):
    rt.register_type(Sample, "archive-test-sample")
    queue.put(Sample(2.0, np.arange(3)))
    queue.finish()
    assert command("archive", "rollouts", path).ends() == "Archived 1 item.\n"
    assert values(path) == [{"reward": 2.0}]
    assert command("load", path, "restored", "--finish").ends() == "Loaded 1 item.\n"
    ((item,),) = restored.batches(5)
    assert (type(item.value), item.value.tokens.tolist()) == (Sample, [0, 1, 2])


def test_pickles_are_archived_unopened_and_loaded_only_with_consent(join, queue, restored, path):
    trusting = join(allow_pickle=True)
    rt.Queue(trusting, "rollouts").put({"reward": 1, "share": Fraction(1, 3)})
    rt.archive(queue, path, drain=True)
    assert values(path) == [{"reward": 1}]
    with pytest.raises(rt.CodecError, match=r"line 1 .* holds a pickle"):
        rt.load(path, restored)
    into = rt.Queue(trusting, "restored")
    rt.load(path, into)
    assert take_all(into).values == [{"reward": 1, "share": Fraction(1, 3)}]


def test_items_in_shared_memory_are_archived(run, queue, path):
    rt.Queue(run, "rollouts", via="shm").put(np.arange(100_000))
    rt.archive(queue, path, drain=True)
    into = rt.Queue(run, "restored", via="shm")
    rt.load(path, into)
    (item,) = take_all(into)
    assert item.via == "shm"
    assert np.array_equal(item.value, np.arange(100_000))


def test_one_object_can_be_chosen_from_a_shared_archive(join, run, run_name, restored, target):
    odd = "it's; \0 {odd}"
    for member, name in ((run, "a"), (run, odd), (join(run=f"{run_name}-2"), "a")):
        source = rt.Queue(member, name)
        source.put([member.name, name])
        rt.archive(source, target, drain=True)
    assert rt.load(target, restored, from_run=run_name, from_name="a") == 1
    assert take_all(restored).values == [[run_name, "a"]]
    assert rt.load(target, restored, from_run=run_name) == 2


def test_a_later_format_is_neither_read_nor_added_to(queue, restored, target):
    queue.put(1)
    rt.archive(queue, target, drain=True)
    if target.endswith(".jsonl"):
        later = {**records(target)[0], "rl_transport": 2}
        with open(target, "w") as file:
            print(json.dumps(later), file=file)
    else:
        query(target, "UPDATE rl_transport_archive SET format = 2 RETURNING format")
    with pytest.raises(rt.CodecError, match="archive format 2; this version reads 1"):
        rt.load(target, restored)
    with pytest.raises(rt.CodecError, match="archive format"):
        rt.archive(queue, target, drain=True)
