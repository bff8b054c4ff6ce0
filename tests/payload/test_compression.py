"""compress=True, for every object."""

import struct

import numpy as np
import pytest
import zstandard

import rl_transport as rt
from rl_transport._base.errors import Damaged
from rl_transport._values.codec import compression, encode
from tests.envs.support import Echo


def episode(steps=700):
    """Frames that mostly repeat, and floats that do not shrink."""
    random = np.random.default_rng(0)
    frames = np.repeat(random.integers(255, size=(1, 84, 84), dtype=np.uint8) // 64, steps, 0)
    frames[np.arange(steps), np.arange(steps) % 84, 3] = 200
    return {"frames": frames, "values": random.random(5000, np.float32), "id": 1}


def through_queue(run, value, **options):
    queue = rt.Queue(run, "queue", **options)
    queue.put(value, confirm=False)
    queue.flush()
    return queue.get(copy=False)[0]


def through_table(run, value, **options):
    table = rt.Table(run, "table", stages={"train": ["cell"]}, **options)
    table.write(table.allocate(1), {"cell": [value]})
    item = table.take("train", 1)[0]
    item.value = item.value["cell"]
    return item


def through_episodes(run, value, **options):
    rt.RolloutPublisher(run, 0, 1, **options).store(value)
    return rt.TrainerFetcher(run).fetch([0])[0]


def through_replay(run, value, **options):
    rt.ReplayBuffer(run, "replay", **options).add(value)
    return rt.ReplayBuffer(run, "replay").sample(1)[0]


def through_weights(run, value, **options):
    rt.Weights(run, **options).publish(value)
    return rt.Weights(run).latest()


def through_envs(run, value, **options):
    with rt.EnvPool(run, 1, make_env=Echo, threads=1, via="redis", **options) as pool:
        pool.reset(timeout=30)
        pool.receive(timeout=30)
        pool.send({0: value})
        return rt.Item(pool.receive(timeout=30)[0].observation, 0)


@pytest.mark.parametrize(
    "carry",
    [through_queue, through_table, through_episodes, through_replay, through_weights, through_envs],
)
def test_frames_travel_small_and_arrive_whole(start_redis, join, carry):
    server = start_redis()
    assert rt.dumps(carry(join(server.url), episode(), compress=True).value) == rt.dumps(episode())
    assert server.client.info("stats")["total_net_input_bytes"] < episode()["frames"].nbytes / 5
    with pytest.raises(TypeError, match="compress"):
        carry(join(), None, compress="no")


def test_small_values_shrink_too_and_peek_sees_through(server, run_name, join):
    queue, value = rt.Queue(join(), "queue", compress=True), {"tokens": np.arange(600)}
    queue.put(value)
    assert queue.stats()["bytes"] < 2400
    with rt.Observer(server.url) as observer:
        (part,) = observer.peek(run_name, "queue")["parts"]
    assert part["structure"]["children"][0]["shape"] == [600]
    assert rt.dumps(queue.get().values[0]) == rt.dumps(value)


def test_shared_memory_is_not_compressed(join):
    queue = rt.Queue(join(), "queue", via="shm", compress=True)
    queue.put(episode())
    assert queue.stats()["bytes"] > episode()["frames"].nbytes


def test_what_does_not_shrink_is_neither_tried_in_full_nor_copied(monkeypatch):
    tried, compress = [], compression.compress
    monkeypatch.setattr(compression, "compress", lambda x: tried.append(len(x)) or compress(x))
    frame = encode({"obs": np.random.default_rng(0).normal(size=2**21).astype(np.float32)})
    assert compression.packed(frame) is frame
    assert sum(tried) < frame.size / 25


@pytest.mark.parametrize(
    ("size", "sections"),
    [
        (1000, [(1000, 10**7)]),
        (1000, [(2000, 2000)]),
        (2**40, [(1000, 1000)]),
        (10**7, [(10**7,) * 2]),
    ],
)
def test_a_payload_that_unpacks_past_its_stated_size_is_refused(size, sections):
    parts = [zstandard.compress(bytes(real)) for _, real in sections]
    table = [
        struct.pack("<II", stated, len(p)) for (stated, _), p in zip(sections, parts, strict=True)
    ]
    with pytest.raises(Damaged):
        compression.unpacked(b"".join([struct.pack("<4sIQ", b"RLZ\x02", 1, size), *table, *parts]))


def test_a_damaged_packed_item_becomes_a_dead_letter(server, run_name, join):
    queue = rt.Queue(join(), "queue", compress=True)
    queue.put_many([episode(), "next"])
    server.client.setrange(server.client.keys(f"rlt:{run_name}:chunk:*")[0], 9, "wrong")
    with queue.get(2, at_least=1) as batch:
        assert batch.values == ["next"]
    assert queue.stats()["dropped_dead_lettered"] == 1
