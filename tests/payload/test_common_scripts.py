"""A common script leaves the server just as its whole script would."""

import contextlib
import random
import re

import numpy as np
import pytest

import rl_transport as rt
from rl_transport._server.server import Server
from scripts.benchmarks.long_calls.catalogue import all_scripts
from tests.support import sender_held_up

_VARYING = re.compile(rb"[0-9a-f]{16,20}|\d{16}")  # members, tokens and times


def contents(client):
    """What the object holds, without what differs between any two runs."""
    readers = {
        b"none": lambda key: [],  # removed in the background since it was listed
        b"hash": lambda key: client.hgetall(key).items(),
        b"zset": lambda key: client.zrange(key, 0, -1, withscores=True),
        b"set": lambda key: client.smembers(key),
        b"list": lambda key: client.lrange(key, 0, -1),
        b"stream": lambda key: [len(fields) for _, fields in client.xrange(key)],
    }
    # A cursor is only where the search for the next number starts.
    keys = [
        key for key in client.keys("rlt:{*}:[qepaw]*") if not key.endswith((b"cursors", b"alive"))
    ]
    keys = [key for key in keys if b":watch:" not in key]
    found = {key: list(readers[client.type(key)](key)) for key in keys}
    return {
        _VARYING.sub(b"", key): sorted(_VARYING.sub(b"", repr(each).encode()) for each in entries)
        for key, entries in found.items()
        if entries
    }


def value(choose):
    return np.zeros(choose.choice([3, 3, 3, 700, 5000]))


def play_queue(run, via, choose):
    queue = rt.Queue(run, "queue", groups=["a", "b"], max_items=12, when_full="raise", via=via)
    for step in range(200):
        with contextlib.suppress(rt.Full):
            yield queue.put(value(choose), version=choose.choice([None, step]))
        if choose.random() < 0.5:
            with queue.get(4, at_least=0, group=choose.choice("ab")) as batch:
                yield batch.keys


def play_queue_of_one_group(run, via, choose):
    queue = rt.Queue(run, "queue", max_items=40, when_full="raise", via=via)
    for step in range(200):
        with contextlib.suppress(rt.Full):
            values = [value(choose) for _ in range(choose.choice([1, 1, 5]))]
            yield queue.put_many(values, version=choose.choice([None, step]))
        if choose.random() < 0.6:
            batch = queue.get(choose.choice([1, 4]), at_least=0)
            yield batch.keys, batch.remaining, [item.attempt for item in batch]
            batch.release() if choose.random() < 0.05 else batch.ack()


def play_requests(run, via, choose):
    fetcher, publisher = rt.TrainerFetcher(run), rt.RolloutPublisher(run, 0, 1, via=via)
    numbers = publisher.requests(timeout=0)
    for first in range(0, 200, 10):
        fetcher.request(wanted := range(first, first + 10))
        for _ in wanted:
            yield publisher.store(value(choose), number=next(numbers))
        fetcher.fetch(wanted[:7]).ack()


def play_requests_one_by_one(run, via, choose):
    """Each store finds nothing more to play, so the worker has to ask."""
    fetcher, publisher = rt.TrainerFetcher(run), rt.RolloutPublisher(run, 0, 1, via=via)
    for _ in range(40):
        numbers = publisher.requests(timeout=0)
        with contextlib.suppress(rt.Timeout):
            while True:
                fetcher.request([choose.randrange(150)])
                yield (number := next(numbers))
                if choose.random() < 0.9:
                    publisher.store(value(choose), number=number)


def play_episodes(run, via, choose):
    fetcher = rt.TrainerFetcher(run, max_bytes=200_000)
    publishers = [rt.RolloutPublisher(run, worker, 2, via=via) for worker in range(2)]
    for step in range(200):
        near = [step // 2 + offset for offset in choose.sample(range(12), 3)]
        with contextlib.suppress(rt.Timeout):
            number = choose.choice([None, None, near[0]])
            yield choose.choice(publishers).store(value(choose), number=number, steps=3, timeout=0)
        choose.choice([fetcher.request, fetcher.request, fetcher.discard])(near[1:])
        if step == 100:
            fetcher.restart(at=50)


def play_batches(run, via, choose):
    fetcher = rt.TrainerFetcher(run)
    publishers = [rt.RolloutPublisher(run, worker, 2, via=via) for worker in range(2)]
    batches = fetcher.batches(7, ahead=1, timeout=0)
    for _ in range(150):
        yield [publisher.store(value(choose)) for publisher in publishers]
        with contextlib.suppress(rt.Timeout), next(batches) as batch:
            yield batch.keys
            continue
        batches = fetcher.batches(choose.choice([1, 3]), ahead=choose.choice([0, 1]), timeout=0)


def play_bundles(run, via, choose):
    fetcher = rt.TrainerFetcher(run)
    publishers = [rt.RolloutPublisher(run, worker, 2, via=via) for worker in range(2)]
    for _ in range(100):
        publisher, count = choose.choice(publishers), choose.choice([1, 1, 3, 4, 9, 70])
        with sender_held_up(publisher):
            stored = [publisher.store([0] * 50, steps=3, confirm=False) for _ in range(count)]
            yield stored
            if choose.random() < 0.2:
                near = [stored[-1] + choose.choice([0, 2, 4])]
                choose.choice([fetcher.request, fetcher.request, fetcher.discard])(near)
        publisher.flush()
        with contextlib.suppress(rt.Gone), fetcher.fetch(stored[:1], timeout=0) as batch:
            yield batch.keys


def play_weights(run, via, choose):
    trainer, reader = rt.Weights(run, via=via), rt.Weights(run)
    for step in range(200):
        yield trainer.publish(value(choose), version=choose.choice([None, step]))
        for read in choose.choices([reader.poll, reader.latest, reader.open], [8, 1, 1], k=2):
            yield (found := read()) and found.version
            if step % 7 == 0:
                yield trainer.publish(None), trainer.publish(None), trainer.versions()
            getattr(found, "close", bool)()


@pytest.mark.parametrize("via", ["redis", "shm"])
@pytest.mark.parametrize(
    ("play", "expected"),
    [
        (play_queue, {"put", "take"}),
        (play_queue_of_one_group, {"put", "take", "end_lease"}),
        (play_episodes, {"store", "free"}),
        (play_requests, {"store", "claim", "fetch", "free"}),
        (play_batches, {"store", "fetch", "free"}),
        (play_requests_one_by_one, {"store", "claim"}),
        (play_bundles, {"store", "fetch", "free"}),
        (play_weights, {"pin"}),
    ],
)
def test_a_common_script_does_what_the_whole_one_does(
    start_redis, monkeypatch, play, expected, via
):
    answered = []

    def run_and_note(server, script, *arguments, run=Server.run):
        reply = run(server, script, *arguments)
        if script.name.endswith("_common") and reply[0] != b"rare":
            answered.append(script.name.partition(".")[2].removesuffix("_common"))
        return reply

    def outcome():
        server = start_redis()
        with rt.connect(server.url, "run") as run:
            steps = play(run, via, random.Random(0))
            results, handles = [next(steps)], dict(steps.gi_frame.f_locals)
            results += steps
            found = contents(server.client)
            del handles  # until now, or their seats would be given up in the background
        return results, {
            key: [each for each in entries if b"wait_us" not in each]
            for key, entries in found.items()
        }

    monkeypatch.setattr(Server, "run", run_and_note)
    results, found = outcome()
    assert set(answered) == expected and len(answered) > 50
    answered.clear()
    for script in all_scripts():
        monkeypatch.setattr(script, "common", None)
    whole_results, whole_found = outcome()
    assert not answered and results == whole_results
    assert {key: len(each) for key, each in found.items()} == {
        key: len(each) for key, each in whole_found.items()
    }
    for key in found:
        if via == "redis" or key.endswith(b"state"):  # slots are reused at any time
            assert found[key] == whole_found[key], key
