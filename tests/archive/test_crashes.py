"""No item is missing and none is there twice, wherever the archive dies."""

import errno
import os
import random
import resource
import signal
import threading
import time

import numpy as np
import pytest

import rl_transport as rt
from tests.archive.support import records, take_all, values
from tests.support import eventually


def archive_until_killed(pipe, url, run_name, target, before_ack):
    if before_ack:
        rt.Batch.ack = lambda batch: os.kill(os.getpid(), signal.SIGKILL)
    rt.archive(rt.Queue(rt.connect(url, run_name), "rollouts"), target)


def test_killed_between_write_and_acknowledgement(queue, target, spawn, server, run_name):
    queue.configure(max_attempts=1)
    queue.put_many(range(10))
    assert spawn(archive_until_killed, server.url, run_name, target, True).join() == -9
    assert values(target) == list(range(10))
    take_all(queue)
    queue.put(10)
    assert queue.stats()["items"] == 11
    assert rt.archive(queue, target, drain=True) == 1
    assert values(target) == list(range(11))
    take_all(queue)
    assert (queue.stats()["bytes"], queue.stats()["dropped"]) == (0, 0)


def test_killed_at_random_moments(run, target, spawn, server, run_name, background):
    queue = rt.Queue(run, "rollouts", max_items=300, groups=["default", "archive"])
    done, chance = threading.Event(), random.Random(0)

    def write_and_train():
        count = 0
        while not done.is_set():
            queue.put_many({"n": count + n, "obs": np.zeros(500)} for n in range(20))
            queue.get(20).ack()
            count += 20
        queue.finish()
        return count

    written = background(write_and_train)
    for _ in range(3):
        before = queue.stats()["consumed"]
        child = spawn(archive_until_killed, server.url, run_name, target, False)
        eventually(lambda: queue.stats()["consumed"] > before, 60)  # noqa: B023
        time.sleep(chance.random() / 20)
        assert child.process.is_alive()
        child.kill()
    done.set()
    rt.archive(queue, target)
    assert sorted(value["n"] for value in values(target)) == list(range(written.result(60)))
    assert queue.stats()["bytes"] == 0


def test_a_last_line_torn_at_any_byte_is_written_once(run, path):
    queue = rt.Queue(run, "rollouts")
    queue.put_many(["first", "second"])
    rt.archive(queue, path, drain=True)  # with no trainer, both are delivered again each time
    whole = path.read_bytes()
    second = whole.index(b"\n") + 1
    cuts = [0, 5, second, second + 1, second + 15, second + 60, len(whole) - 2, len(whole) - 1]
    for torn in [*(whole[:cut] for cut in cuts), whole[:second] + bytes(40)]:
        path.write_bytes(torn)
        rt.archive(queue, path, drain=True)
        assert path.read_bytes() == whole


def test_redelivery_out_of_order(queue, target):
    queue.put_many(range(6))
    early = queue.get(3, group="archive")
    assert rt.archive(queue, target, drain=True) == 3
    early.release()
    assert rt.archive(queue, target, drain=True) == 3
    queue.remove_group("archive")
    assert rt.archive(queue, target, drain=True) == 0
    assert values(target) == [3, 4, 5, 0, 1, 2]


def test_a_later_run_of_the_same_name_reuses_keys(join, target):
    for _ in range(2):
        run = join()
        queue = rt.Queue(run, "rollouts")
        queue.put("the same")
        assert rt.archive(queue, target, drain=True) == 1
        run.delete()
    assert [record["key"] for record in records(target)] == [1, 1]


def test_a_server_that_goes_back_to_a_snapshot_reuses_keys(start_redis, join, path):
    redis = start_redis()
    with join(redis.url) as run:
        rt.Queue(run, "rollouts").put("saved")
    redis.client.save()
    for value in ("forgotten", "new"):
        with join(redis.url) as run:
            queue = rt.Queue(run, "rollouts")
            queue.put(value)
            rt.archive(queue, path, drain=True)
        redis.kill()
        redis.start()
    found = [(record["key"], record["value"]) for record in records(path)]
    assert found == [(1, "saved"), (2, "forgotten"), (2, "new")]


def archive_without_room(pipe, url, run_name, path):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    with rt.connect(url, run_name) as run:
        try:
            rt.archive(rt.Queue(run, "rollouts"), path, drain=True)
        except OSError as error:
            pipe.send(error.errno)


def test_a_failed_write_acknowledges_nothing(queue, path, spawn, server, run_name):
    queue.put_many(range(50))
    child = spawn(archive_without_room, server.url, run_name, path)
    assert (child.receive(), child.join(), path.stat().st_size) == (errno.EFBIG, 0, 1000)
    rt.archive(queue, path, drain=True)
    assert values(path) == list(range(50))


@pytest.mark.parametrize("content", [b'{"prompt": "mine"}\n', b'{"prompt": "mine"}', b"notes"])
def test_somebody_elses_file_is_left_alone(queue, path, content):
    path.write_bytes(content)
    with pytest.raises(rt.CodecError, match=r"line 1 of .* is not a record"):
        rt.archive(queue, path, drain=True)
    assert (path.read_bytes(), list(queue.groups())) == (content, ["default"])
