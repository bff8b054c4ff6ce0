"""Every object, through a server that comes back with all, some or none of its data."""

import threading

import pytest

import rl_transport as rt
from tests.faults.objects import OBJECTS
from tests.payload.tools import episode, number_in
from tests.support import eventually

DURABLE = ("--appendonly", "yes", "--appendfsync", "always")
REPORTS = {"empty": "came back empty", "rolled back": "lost writes"}

every_object = pytest.mark.parametrize("kind", OBJECTS)
every_loss = pytest.mark.parametrize("loss", REPORTS)


def until_waiting(server, readers=1):
    """A reader subscribes when it has found nothing."""
    eventually(lambda: len(server.client.pubsub_shardchannels("*:data")) >= readers)


def restart(server):
    server.kill()
    server.start()


@pytest.mark.parametrize("via", ["inline", "redis", "shm"])
def test_what_is_stored_survives_a_restart(start_redis, join, via):
    server = start_redis(*DURABLE)
    run = join(server.url)
    objects = [kind(run, via) for kind in OBJECTS]
    for each in objects:
        each.write(0, episode(7))
    restart(server)
    assert [number_in(each.read(0)) for each in objects] == [7] * len(objects)


def test_calls_that_wait_or_begin_during_an_outage_succeed(start_redis, join, background):
    server = start_redis(*DURABLE)
    reading, writing = join(server.url), join(server.url)
    writers = [kind(writing) for kind in OBJECTS]
    reads = [background(kind(reading).read, 0) for kind in OBJECTS]
    until_waiting(server, len(OBJECTS))
    server.kill()
    writes = [background(each.write, 0, episode(7)) for each in writers]
    server.start()
    assert [write.result() for write in writes] == [None] * len(OBJECTS)
    assert [number_in(read.result()) for read in reads] == [7] * len(OBJECTS)
    assert [each.handle.stats()["produced"] for each in writers] == [1] * len(OBJECTS)


def test_leases_are_kept_through_a_restart(start_redis, join):
    server = start_redis(*DURABLE)
    run = join(server.url)
    queue, table = rt.Queue(run, "queue"), rt.Table(run, "table", stages={"train": ["cell"]})
    queue.put_many([0, 1])
    table.write([0, 1], {"cell": [0, 1]})
    batches = [queue.get(), table.take("train", 1)]
    restart(server)
    assert queue.get(2, at_least=1).values == [1]
    assert table.take("train", 2, at_least=1).keys == [1]
    for batch in batches:
        batch.ack()
    assert [each.stats()["consumed"] for each in (queue, table)] == [1, 1]


@every_object
@every_loss
def test_a_loss_is_reported_to_the_writer(start_redis, join, kind, loss):
    server = start_redis()
    writer = kind(join(server.url))
    writer.write(0, "saved")
    if loss == "rolled back":
        server.client.save()
    writer.write(1, "lost")
    restart(server)
    with pytest.raises(rt.Unavailable, match=REPORTS[loss]):
        writer.write(2, "refused")
    if loss == "rolled back":
        assert kind(join(server.url)).read(0) == "saved"
        writer.write(1, "later calls work")


def test_a_rollback_to_before_the_writer_joined_is_reported(start_redis, join, caplog):
    server = start_redis()
    join(server.url)
    server.client.save()
    queue = rt.Queue(join(server.url), "queue")
    queue.put("lost")
    restart(server)
    eventually(lambda: "rejoined" in caplog.text)  # the heartbeat is the first to meet the server
    with pytest.raises(rt.Unavailable, match="lost writes"):
        queue.put("refused")


@every_loss
def test_a_loss_is_reported_to_readers_that_wait(start_redis, join, background, loss):
    """They have written nothing, and the writer, who could tell, has gone."""
    server = start_redis()
    readers = [kind(join(server.url)) for kind in OBJECTS]
    with join(server.url) as writing:
        writers = [kind(writing) for kind in OBJECTS]
        if loss == "rolled back":
            server.client.save()
        for writer in writers:
            writer.write(0, "lost")
        assert [reader.read(0) for reader in readers] == ["lost"] * len(OBJECTS)
    again = [background(reader.read, 1) for reader in readers]
    until_waiting(server, len(OBJECTS))
    restart(server)
    for kind, read in zip(OBJECTS, again, strict=True):
        error = read.exception(20)
        assert isinstance(error, rt.Unavailable), (kind, error)
        assert REPORTS[loss] in str(error)


@every_loss
def test_a_loss_is_reported_to_a_writer_that_waits_for_room(start_redis, join, background, loss):
    server = start_redis()
    queue = rt.Queue(join(server.url), "queue", max_items=1)
    if loss == "rolled back":
        server.client.save()
    queue.put("lost")
    put = background(queue.put, "waiting", timeout=60)
    eventually(lambda: queue.stats()["blocked_writers"])
    restart(server)
    with pytest.raises(rt.Unavailable, match=REPORTS[loss]):
        put.result()


class Gated:
    """An environment whose steps wait for leave."""

    def __init__(self):
        self.stepping, self.may_step = threading.Event(), threading.Event()
        self.steps = 0

    def reset(self, *, seed=None):
        return 0, {}

    def step(self, action):
        self.stepping.set()
        assert self.may_step.wait(60)
        self.steps += 1
        return action, 0.0, False, False, {}

    def close(self):
        pass


@pytest.mark.parametrize("loss", [None, *REPORTS])
def test_a_pool_in_the_middle_of_a_step(start_redis, join, background, loss):
    server, env = start_redis(*(() if loss else DURABLE)), Gated()
    background(rt.serve_env, join(server.url), lambda: env, [0])
    pool = rt.EnvPool(join(server.url), 1)
    pool.reset(timeout=60)
    pool.receive(timeout=60)
    if loss == "rolled back":
        server.client.save()
    pool.send({0: 7})
    assert env.stepping.wait(60)
    reply = background(pool.receive, timeout=60)
    restart(server)
    # A step is not stored, so going back to a snapshot loses nothing of it.
    if loss not in (None, "rolled back"):
        # The step is held back, or its reply could come before the news.
        with pytest.raises(rt.Unavailable, match=REPORTS[loss]):
            reply.result()
        env.may_step.set()
    else:
        env.may_step.set()
        assert [step.observation for step in reply.result()] == [7]
        assert env.steps == 1
