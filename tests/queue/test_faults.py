"""Deaths, cut connections, a full or restarted server, forks and threads."""

import multiprocessing
import random

import pytest

import rl_transport as rt
from rl_transport._objects.queue.scripts import LEASES, PUT, RESERVE
from tests.proxy import AFTER, BEFORE, calls
from tests.queue.support import PATIENCE, blob, counters, drain, keys_of, take
from tests.support import eventually

either_side = pytest.mark.parametrize("where", [BEFORE, AFTER])


def test_a_silent_readers_items_go_to_another(queue, elsewhere):
    queue.put_many(range(4))
    killed, paused = elsewhere(mortal=True), elsewhere(mortal=True)
    killed.get(2), paused.get(2)
    killed.process.kill(), paused.process.pause()
    batch = queue.get(4, timeout=PATIENCE)
    # Only the killed reader's items have cost an attempt.
    assert [(item.value, item.attempt) for item in batch] == [(0, 2), (1, 2), (2, 1), (3, 1)]
    paused.process.resume()
    with pytest.raises(rt.LeaseLost):
        paused.ack()
    batch.release()
    assert paused.take(4) == [0, 1, 2, 3]


@pytest.mark.parametrize("via", ["redis", "shm"])
def test_items_outlive_their_writer(queue, elsewhere, via):
    writer = elsewhere(via=via)
    writer.put(blob(7, 2_000_000))
    writer.process.kill()
    assert (take(queue)[0] == 7).all()


def test_a_reader_on_another_host_gets_what_lay_in_shared_memory(open_queue, elsewhere):
    writer = open_queue(via="shm")
    writer.put(blob(7, 2_000_000))
    assert (elsewhere(remote=True).take()[0] == 7).all()


@either_side
@pytest.mark.parametrize("confirm", [True, False])
@pytest.mark.parametrize("size", [10, 100_000])
def test_a_cut_put_is_stored_once(proxy, join, where, confirm, size):
    queue = rt.Queue(join(proxy.url), "rollouts")
    proxy.cut_once(where, calls(PUT))
    for number in range(3):
        queue.put(blob(number, size), confirm=confirm)
    queue.flush()
    assert ([value[0] for value in drain(queue)], proxy.cuts) == ([0, 1, 2], 1)


@either_side
@pytest.mark.parametrize("reader", [None, "trainer"])
@pytest.mark.parametrize("script", [LEASES.take, LEASES.end_lease], ids=["get", "ack"])
def test_a_cut_read_loses_and_repeats_nothing(proxy, join, where, reader, script):
    queue = rt.Queue(join(proxy.url), "rollouts", reader=reader)
    queue.put_many(range(4))
    proxy.cut_once(where, calls(script))
    assert [take(queue, 2), take(queue, 2)] == [[0, 1], [2, 3]]
    assert (proxy.cuts, *counters(queue, "consumed", "in_flight")) == (1, 4, 0)


@either_side
def test_a_cut_reservation_and_commit_count_once(proxy, join, where):
    queue = rt.Queue(join(proxy.url), "rollouts", reader="t", max_lag=0, per_version=1)
    proxy.cut_once(where, calls(RESERVE))
    queue.reserve(version=0, timeout=PATIENCE).put("only")
    take(queue, version=0)
    state = queue.state_dict()
    proxy.cut_once(where, calls(LEASES.commit))
    queue.commit()
    queue.load_state_dict(state)
    assert (proxy.cuts, *counters(queue, "consumed", "bytes", "reserved")) == (2, 1, 0, 0)


@pytest.mark.parametrize("reader", [None, "trainer"])
def test_a_read_that_gives_up_has_consumed_nothing(proxy, join, reader):
    queue = rt.Queue(join(proxy.url, reconnect_timeout=0.2), "rollouts", reader=reader)
    queue.put_many(range(2))
    proxy.rule = lambda command: AFTER if calls(LEASES.take)(command) else None
    with pytest.raises(rt.Unavailable):
        queue.get(2)
    proxy.rule = lambda command: None
    batch = queue.get(2, timeout=PATIENCE)
    assert [(item.value, item.attempt) for item in batch] == [(0, 1), (1, 1)]


def test_a_full_server_refuses_puts_and_still_serves_readers(start_redis, join):
    url = start_redis("--maxmemory", "16mb").url
    writer, reader = rt.Queue(join(url), "rollouts"), rt.Queue(join(url), "rollouts", reader="t")
    for size in (500_000, 2000):
        with pytest.raises(rt.Full):
            for number in range(10_000):
                writer.put(blob(number, size))
    stored = writer.stats()["produced"]
    reader.get(2).release()
    assert len(drain(reader)) == stored > 10
    reader.commit(reader.state_dict())
    eventually(lambda: not writer.stats()["bytes"])
    writer.put("room again")
    assert take(reader) == ["room again"]


def test_items_and_leases_survive_a_restart_of_the_server(start_redis, join):
    server = start_redis("--appendonly", "yes", "--appendfsync", "always")
    queue = rt.Queue(join(server.url), "rollouts")
    queue.put_many(range(6))
    held = queue.get(2)
    queue.get(2).release()
    server.kill(), server.start()
    held.ack()
    assert [(item.value, item.attempt) for item in queue.get(4)] == [(2, 2), (3, 2), (4, 1), (5, 1)]


def use_in_a_fork(pipe, url, name):
    with rt.connect(url, name) as run:
        queue = rt.Queue(run, "rollouts", max_lag=0, per_version=9)
        queue.put("held")
        with queue.producer() as producer, queue.reserve() as slot, queue.get() as batch:

            def child():
                batch.release(), slot.close(), producer.close()
                queue.put("from the child", confirm=False)
                run.close()

            process = multiprocessing.get_context("fork").Process(target=child)
            process.start()
            process.join()
            state = counters(queue, "in_flight", "producers", "reserved", "finished")
            pipe.send((process.exitcode, state, drain(queue)))


def test_a_forked_child_leaves_what_its_parent_holds_alone(server, spawn, run_name):
    parent = spawn(use_in_a_fork, server.url, run_name)
    assert parent.receive() == (0, (1, 1, 1, 0), ["from the child"])


@pytest.mark.parametrize("reader", [None, "trainer"])
def test_threads_share_a_handle_while_connections_break(proxy, join, background, reader):
    queue = rt.Queue(join(proxy.url), "rollouts", max_items=16, producers=4, reader=reader)
    dice = random.Random(0)
    proxy.rule = lambda command: (
        dice.choice([BEFORE, AFTER]) if command[0] == b"EVALSHA" and dice.random() < 0.03 else None
    )

    def write(thread):
        with queue.producer():
            for number in range(50):
                queue.put((thread, number), confirm=thread < 2, timeout=PATIENCE)

    def read():
        values = []
        for batch in queue.batches(3, timeout=PATIENCE):
            with batch:
                values += batch.values
        return values

    writes, reads = [background(write, n) for n in range(4)], [background(read) for _ in range(3)]
    assert [write.result() for write in writes] == [None] * 4
    values = sorted(value for read in reads for value in read.result())
    assert values == [(thread, number) for thread in range(4) for number in range(50)]
    assert proxy.cuts > 0


@pytest.mark.parametrize("via", ["redis", "shm"])
def test_keys_and_files_level_off(server, join, run_name, shm, via):
    run = join()
    trainer = rt.Queue(run, "rollouts", reader="t", groups=["default", "log"], max_attempts=1)
    writer = rt.Queue(run, "rollouts", via=via, max_lag=0, per_version=4)
    sizes = {b"hash": "hlen", b"set": "scard", b"zset": "zcard", b"stream": "xlen", b"list": "llen"}

    def cycle(version):
        for number in range(4):
            writer.reserve(version=version).put(blob(number, 200_000))
        take(trainer, 4, version=version)
        trainer.commit(trainer.state_dict())
        for rank in [rt.Queue(run, "rollouts", rank=r, world_size=2) for r in range(2)]:
            with rank:
                take(rank, 2, group="log")

    def footprint():
        keys = keys_of(server, run_name)
        ours = [(key, server.client.type(key)) for key in keys if b":queue:" in key]
        entries = sum(getattr(server.client, sizes[kind])(key) for key, kind in ours)
        return len(keys), entries, sum(file.stat().st_size for file in shm.iterdir())

    for version in range(5):
        cycle(version)
    before = footprint()
    for version in range(5, 30):
        cycle(version)
    eventually(lambda: all(now <= then + 2 for now, then in zip(footprint(), before, strict=True)))
    run.delete()
    assert (keys_of(server, run_name), list(shm.iterdir())) == ([], [])
