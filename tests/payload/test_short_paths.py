"""The short paths of scripts, bundles, and large writes in one round trip."""

import contextlib
import random
import re

import numpy as np
import pytest

import rl_transport as rt
from rl_transport._objects.episodes.scripts import STORE
from rl_transport._objects.queue.scripts import PUT
from rl_transport._objects.weights.scripts import PIN
from rl_transport._server.script import Script
from tests.proxy import AFTER, BEFORE, Proxy, calls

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
    ("play", "scripts"),
    [(play_queue, [PUT]), (play_episodes, [STORE]), (play_weights, [PIN])],
)
def test_a_short_path_does_what_the_general_script_does(
    start_redis, monkeypatch, play, scripts, via
):
    def outcome():
        server = start_redis()
        with rt.connect(server.url, "run") as run:
            steps = play(run, via, random.Random(0))
            results, handles = [next(steps)], dict(steps.gi_frame.f_locals)
            results += steps
            found = contents(server.client)
            del handles  # until now, or their seats would be given up in the background
        for name in [key for key in found if key.endswith((b"stats", b"areas", b"payloads"))]:
            found[name] = [each for each in found[name] if b"wait_us" not in each]
        # Only the general scripts read whole hashes, or look a version up by its place.
        command = "zrange" if play is play_weights else "hgetall"
        return results, found, server.client.info("commandstats")[f"cmdstat_{command}"]["calls"]

    results, found, reads = outcome()
    monkeypatch.setattr(Script, "_short_path", lambda self: ())
    for script in scripts:
        monkeypatch.setattr(script, "_source", b"")
        monkeypatch.setattr(script, "_sha", b"")
    general_results, general_found, general_reads = outcome()
    assert reads < general_reads - 60
    assert results == general_results
    assert {key: len(each) for key, each in found.items()} == {
        key: len(each) for key, each in general_found.items()
    }
    for key in found:
        if via == "redis" or key.endswith((b"stats", b"state")):  # slots are reused at any time
            assert found[key] == general_found[key], key


def test_a_bundle_is_deleted_with_the_last_of_its_items(start_redis):
    server = start_redis()
    with rt.connect(server.url, "run") as run:
        queue, stream = rt.Queue(run, "queue"), "rlt:{run}:queue:queue:stream"
        queue.put_many(range(320))
        assert server.client.xlen(stream) == 10
        batches = [queue.get(count) for count in (5, 1, 314)]
        assert [item.value for batch in batches for item in batch] == list(range(320))
        batches[0].ack()
        batches[2].ack()
        batches[1].release()
        assert server.client.xlen(stream) == 1
        with queue.get(group="late") as late, queue.get() as again:
            assert late.values == again.values == [5]
        assert server.client.xlen(stream) == 0
        assert not server.client.keys("*:bundles")


@pytest.fixture
def proxied(start_redis):
    server = start_redis()
    with Proxy(server.port) as proxy, rt.connect(proxy.url, "run") as run:
        queue = rt.Queue(run, "queue", via="redis")
        queue.put(np.zeros(2**18))  # a new writer asks for room first
        queue.get().ack()
        yield server, proxy, queue, run


def test_large_items_share_one_script_call_that_does_not_ask_first(proxied):
    _, proxy, queue, _ = proxied
    seen = []
    proxy.rule = lambda command: (
        seen.append(command[0]) if command[0] == b"SET" or calls(PUT)(command) else None
    )
    queue.put_many([np.full(2**18, number) for number in range(5)])
    assert seen == [b"SET"] * 15 + [b"EVALSHA"]
    assert [each[-1] for each in queue.get(5).values] == list(range(5))


@pytest.mark.parametrize("where", [BEFORE, AFTER])
@pytest.mark.parametrize("command", ["chunk", "script"])
def test_a_large_write_that_is_cut_is_stored_once_and_whole(proxied, command, where):
    server, proxy, queue, run = proxied
    proxy.cut_once(where, calls(PUT) if command == "script" else lambda words: words[0] == b"SET")
    queue.put(np.arange(2**18))
    with queue.get(2, at_least=1) as batch:
        assert proxy.cuts == 1
        assert [each.tolist() for each in batch.values] == [list(range(2**18))]
    # Chunks from the cut connection may arrive late, and closing the run sweeps them up.
    run.close()
    assert not server.client.keys("*:chunk:*")
