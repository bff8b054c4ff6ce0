"""Large writes send their chunks in the same round trip as their script."""

import numpy as np
import pytest

import rl_transport as rt
from rl_transport._objects.queue.scripts import PUT
from tests.proxy import AFTER, BEFORE, LATE, Proxy, calls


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


def test_a_chunk_that_arrives_after_its_payload_was_freed_is_swept_up(start_redis):
    server = start_redis()
    with Proxy(server.port) as proxy, rt.connect(proxy.url, "run") as run:
        weights = rt.Weights(run, via="redis", keep=1)
        proxy.cut_once(LATE, lambda words: words[0] == b"SET")
        for value in np.arange(2**21), "small", "small":
            weights.publish(value)
        proxy.deliver_late()
        assert len(server.client.keys("*:chunk:*")) == 1
    assert not server.client.keys("*:chunk:*")
