"""RolloutDataset over each kind of source, alone and under torchrun."""

import dataclasses
import functools
import json
import pickle
import sys
import threading
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import rl_transport as rt
from rl_transport.torch import RolloutDataset
from tests.commands import ROOT, launch
from tests.support import eventually, free_port

__all__ = ["launch"]

each_source = pytest.mark.parametrize("kind", ["episodes", "queue", "table", "replay"])
each_leased = pytest.mark.parametrize("kind", ["queue", "table"])
each_ranked = pytest.mark.parametrize("kind", ["episodes", "queue", "table"])


def open_source(run, kind, **options):
    """Each gives every item once and in order."""
    if kind == "episodes":
        return rt.TrainerFetcher(run, **options)
    if kind == "queue":
        return rt.Queue(run, kind, **options)
    if kind == "table":
        return rt.Table(run, kind, stages={"train": ["x"]}, **options)
    return rt.ReplayBuffer(run, kind, sampler="highest", max_uses=1, **options)


def supply(run, kind, numbers, finish=True, **options):
    values = [{"x": number} for number in numbers]
    if kind == "episodes":
        with rt.RolloutPublisher(run, 0, 1) as publisher:
            for value in values:
                publisher.store(value)
    source = open_source(run, kind, **options)
    if kind == "queue":
        source.put_many(values)
    elif kind == "table":
        source.write(source.allocate(len(values)), {"x": list(numbers)})
    elif kind == "replay":
        source.add_many(values)
    if finish:
        source.finish()
    return source


def dataset_of(source, size=2, **options):
    stage = {"stage": "train"} if isinstance(source, rt.Table) else {}
    return RolloutDataset(source, size, **{"timeout": 60, **stage, **options})


def numbers(batches):
    return [batch["x"].tolist() for batch in batches]


def prefetching():
    return [thread for thread in threading.enumerate() if thread.name == "rl_transport-prefetch"]


def has_prefetched():
    return not prefetching()


@pytest.mark.core
@each_source
@pytest.mark.parametrize("prefetch", [True, False])
def test_every_item_comes_once_and_is_acknowledged(join, kind, prefetch):
    source = supply(join(), kind, range(6))
    assert numbers(dataset_of(source, prefetch=prefetch)) == [[0, 1], [2, 3], [4, 5]]
    assert (source.stats()["consumed"], source.stats()["items"]) == (6, 0)
    eventually(lambda: not prefetching())


@each_ranked
@pytest.mark.parametrize(("prefetch", "read"), [(True, 2), (False, 1)])
def test_one_batch_is_prepared_ahead_and_none_is_acknowledged_early(join, kind, prefetch, read):
    source, threads = supply(join(), kind, range(8)), []

    def collate(values):
        threads.append(threading.current_thread())
        return values

    batches = iter(dataset_of(source, collate=collate, prefetch=prefetch))
    next(batches)
    eventually(has_prefetched)
    assert (len(threads), source.stats()["consumed"]) == (read, 0)
    assert threading.current_thread() not in threads
    next(batches)
    assert source.stats()["consumed"] == 2


@each_ranked
@pytest.mark.parametrize("leaving", ["break", "error", "close"])
def test_leaving_a_loop_gives_back_the_current_batch_and_the_next(join, kind, leaving):
    source = supply(join(), kind, range(8))
    dataset = dataset_of(source)

    def train():
        for batch in dataset:
            if batch["x"][0] == 2:
                eventually(has_prefetched)
                if leaving == "break":
                    break
                if leaving == "error":
                    raise ZeroDivisionError
                dataset.close()

    if leaving == "error":
        with pytest.raises(ZeroDivisionError):
            train()
    else:
        train()
    assert (source.stats()["consumed"], source.stats().get("in_flight", 0)) == (2, 0)
    assert numbers(dataset) == [[2, 3], [4, 5], [6, 7]]


@each_source
def test_ack_before_a_break_repeats_and_loses_nothing(join, kind):
    source = supply(join(), kind, range(6), **({"max_attempts": 1} if kind == "queue" else {}))
    dataset, seen = dataset_of(source), []
    for _ in range(4):
        for batch in dataset:
            seen.append(batch)
            eventually(has_prefetched)
            dataset.ack()
            break
    assert numbers(seen) == [[0, 1], [2, 3], [4, 5]]


@each_source
def test_steps_ends_a_loop_with_nothing_held(join, kind):
    source = supply(join(), kind, range(8))
    dataset = dataset_of(source, steps=2)
    assert numbers(dataset) == [[0, 1], [2, 3]]
    assert source.stats()["consumed"] == 4
    assert numbers(dataset) == [[4, 5], [6, 7]]


@pytest.mark.parametrize("kind", ["queue", "table", "replay"])
def test_a_waiting_prefetch_ends_with_the_loop_and_takes_nothing_later(join, kind):
    source = supply(join(), kind, range(2), finish=False)
    dataset = dataset_of(source, timeout=None)
    for _ in dataset:
        assert prefetching()
        dataset.ack()
        break
    eventually(lambda: not prefetching())
    assert numbers(dataset_of(supply(join(), kind, [2, 3]))) == [[2, 3]]


def test_close_from_another_thread_ends_a_waiting_loop(join, background):
    dataset = dataset_of(rt.Queue(join(), "queue"), timeout=None)
    training = background(list, dataset)
    eventually(prefetching)
    dataset.close()
    assert training.result(20) == []


def test_a_new_loop_ends_the_one_before(join):
    dataset = dataset_of(supply(join(), "queue", range(4)))
    first, second = iter(dataset), iter(dataset)
    assert numbers([next(first), next(second)]) == [[0, 1], [0, 1]]
    assert list(first) == []
    assert numbers(second) == [[2, 3]]


@each_source
def test_a_timeout_says_what_is_missing_and_the_next_loop_goes_on(join, kind):
    run = join()
    worker = rt.RolloutPublisher(run, 0, 1)
    source = open_source(run, kind)
    dataset = dataset_of(source, timeout=0.05)
    with pytest.raises(rt.Timeout, match=r"no batch.*run"):
        list(dataset)
    worker.close()
    supply(run, kind, range(4))
    assert numbers(dataset_of(source)) == [[0, 1], [2, 3]]


@each_source
def test_a_timeout_of_zero_takes_what_is_there(join, kind):
    dataset = dataset_of(supply(join(), kind, range(8)), timeout=0)
    assert numbers(dataset) == [[0, 1], [2, 3], [4, 5], [6, 7]]


def test_a_long_step_does_not_count_towards_the_timeout(join):
    queue = supply(join(), "queue", range(2), finish=False)
    batches = iter(dataset_of(queue, timeout=0.05))
    next(batches)
    prefetching()[0].join(0.3)
    supply(join(), "queue", [2, 3])
    assert numbers(batches) == [[2, 3]]


def test_the_end_waits_for_what_another_reader_may_give_back(join, background):
    other = supply(join(), "queue", range(4))
    held = other.get(2)
    batches = iter(dataset_of(rt.Queue(join(), "queue")))
    assert numbers([next(batches)]) == [[2, 3]]
    eventually(has_prefetched)
    rest = background(numbers, batches)
    eventually(lambda: other.stats()["consumed"] == 2)
    held.release()
    assert rest.result(20) == [[0, 1]]


def test_an_error_in_collating_comes_in_its_turn_and_gives_the_batch_back(join):
    queue = rt.Queue(join(), "queue")
    queue.put_many([[1], [2], [3], [4, 4]])
    batches = iter(dataset_of(queue))
    assert next(batches).tolist() == [[1], [2]]
    with pytest.raises(ValueError, match="collate pads"):
        next(batches)
    padding = functools.partial(rt.collate, pad_value=-1)
    [(padded, lengths)] = dataset_of(queue, collate=padding, steps=1)
    assert (padded.tolist(), lengths.tolist()) == ([[3, -1], [4, 4]], [1, 2])
    assert isinstance(padded, torch.Tensor) and isinstance(lengths, torch.Tensor)


Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Turn:
    observation: np.ndarray
    extras: OrderedDict


def test_every_array_becomes_a_tensor_on_the_device(join):
    rt.register_type(Pair, "test_torch.Pair")
    rt.register_type(Turn, "test_torch.Turn")
    queue = rt.Queue(join(), "queue")
    extras = OrderedDict(pair=Pair(torch.ones(3, dtype=torch.bfloat16), True), text="go")
    queue.put_many([Turn(np.zeros(4, ">f4"), extras)] * 2)
    [turn] = dataset_of(queue, device="meta", steps=1)
    assert isinstance(turn.extras, OrderedDict) and turn.extras["text"] == ["go", "go"]
    tensors = [turn.observation, turn.extras["pair"].left, turn.extras["pair"].right]
    assert [(tensor.device.type, tensor.dtype, tensor.shape) for tensor in tensors] == [
        ("meta", torch.float32, (2, 4)),
        ("meta", torch.bfloat16, (2, 3)),
        ("meta", torch.bool, (2,)),
    ]


def test_the_current_batch_serves_to_update_priorities(join):
    buffer = rt.ReplayBuffer(join(), "replay", sampler="prioritized")
    buffer.add_many(range(4), version=[0, 0, 1, 1])
    dataset = RolloutDataset(buffer, 64, steps=2, prefetch=False, min_version=1)
    for step, values in enumerate(dataset):
        assert set(values.tolist()) == ({3} if step else {2, 3})
        assert set(dataset.batch.probabilities) == {1 if step else 0.5}
        buffer.set_priorities(dataset.batch.keys, values - 2)


def test_the_current_batch_serves_to_complete_a_stage(join):
    table = rt.Table(join(), "table", stages={"score": ["x"], "train": ["y"]})
    table.write(table.allocate(4), {"x": [0, 1, 2, 3]})
    dataset = RolloutDataset(table, 2, stage="score", steps=2, timeout=60)
    for batch in dataset:
        table.write(dataset.batch.keys, {"y": (batch["x"] * 2).tolist()}, completes=dataset.batch)
    assert table.take("train", 4, timeout=20).stack()["y"].tolist() == [0, 2, 4, 6]


@each_leased
@pytest.mark.parametrize("world_size", [1, 2])
def test_a_checkpoint_covers_the_current_batch_and_not_the_next(join, kind, world_size):
    supply(join(), kind, range(10 * world_size))

    def launch_ranks():
        return [
            dataset_of(open_source(join(), kind, reader="t", rank=rank, world_size=world_size))
            for rank in range(world_size)
        ]

    datasets, trained = launch_ranks(), []
    for step, batches in enumerate(zip(*datasets, strict=True)):
        if step <= 1:
            trained += batches
        if step == 1:
            eventually(has_prefetched)
            state = datasets[0].state_dict()
        if step == 2:
            break
    datasets = launch_ranks()
    for dataset in datasets:
        dataset.load_state_dict(state)
    for batches in zip(*datasets, strict=True):
        trained += batches
    assert sorted(np.ravel(numbers(trained))) == list(range(10 * world_size))


@each_ranked
def test_ranks_stay_in_step_when_only_one_has_prefetched_at_a_break(join, kind):
    datasets = [
        dataset_of(open_source(join(), kind, rank=rank, world_size=2), prefetch=rank == 0)
        for rank in range(2)
    ]
    supply(join(), kind, range(12))
    seen = []
    for batches in zip(*datasets, strict=True):
        seen += batches
        eventually(has_prefetched)
        for dataset in datasets:
            dataset.ack()
        break
    for batches in zip(*datasets, strict=True):
        seen += batches
    assert sorted(np.ravel(numbers(seen))) == list(range(12))


@each_ranked
def test_ranks_without_patience_still_get_disjoint_items(join, kind):
    datasets = [
        dataset_of(open_source(join(), kind, rank=rank, world_size=2), timeout=0, steps=4)
        for rank in range(2)
    ]
    supply(join(), kind, range(16))
    seen = [batch for batches in zip(*datasets, strict=True) for batch in batches]
    assert sorted(np.ravel(numbers(seen))) == list(range(16))


def test_a_loader_works_without_workers_and_says_why_not_with_them(join):
    queue = supply(join(), "queue", range(4))
    dataset = dataset_of(queue)
    with pytest.raises(ValueError, match="prefetches on threads"):
        list(DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context="fork"))
    with pytest.raises(TypeError, match="prefetches on threads"):
        pickle.dumps(dataset)
    assert numbers(DataLoader(dataset, batch_size=None)) == [[0, 1], [2, 3]]


def test_bad_arguments_are_named(join):
    run = join()
    queue = rt.Queue(run, "queue")
    for cause, call in {
        "source": lambda: RolloutDataset(rt.Weights(run), 1),
        "batch_size": lambda: RolloutDataset(queue, 0),
        "steps": lambda: RolloutDataset(queue, 1, steps=1.5),
        "stage= for a table": lambda: RolloutDataset(open_source(run, "table"), 1),
        "no other source": lambda: RolloutDataset(queue, 1, stage="train"),
        "collate": lambda: RolloutDataset(queue, 1, collate="pad"),
        "prefetch": lambda: RolloutDataset(queue, 1, prefetch=4),
        "timeout": lambda: RolloutDataset(queue, 1, timeout=float("nan")),
        "gruop": lambda: list(RolloutDataset(queue, 1, gruop="a")),
        "named reader": lambda: RolloutDataset(open_source(run, "replay"), 1).state_dict(),
    }.items():
        with pytest.raises((TypeError, ValueError), match=cause):
            call()


def test_two_ranks_under_torchrun(server, run_name, join, launch, tmp_path):
    run = join()
    for kind in ("episodes", "queue"):
        supply(run, kind, range(11))
    supply(run, "table", range(10), group_size=2)
    supply(run, "replay", range(12))
    launch(
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--master-addr=127.0.0.1", f"--master-port={free_port()}"),
        *("--module", "tests.torch_ranks", server.url, run_name, tmp_path),
        GLOO_SOCKET_IFNAME="lo",
        PYTHONPATH=str(ROOT),
    ).ends()
    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]

    for kind, sizes, remainder in [
        ("episodes", [2, 2, 1], 0),
        ("queue", [2, 2, 1], 1),
        ("table", [2, 2], 2),
        ("replay", [2, 2, 2], 0),
    ]:
        shares = [report[kind]["seen"] for report in reports]
        assert [list(map(len, share)) for share in shares] == [sizes, sizes], kind
        seen = sorted(number for share in shares for batch in share for number in batch)
        assert seen == list(range(2 * sum(sizes))), kind
        assert [report[kind]["remainder"] for report in reports] == [remainder] * 2, kind
    for report in reports:
        assert all(first // 2 == second // 2 for first, second in report["table"]["seen"])
        assert "starved" in report["timeout"]
        [warning] = report["warnings"].pop("unranked")
        assert "without rank= and world_size=" in warning
        assert report["warnings"] == {"ranked": [], "replay": []}
