"""Runs that each release's own code has written, and that code meeting an upgraded run."""

import io
import os
import signal
import subprocess
import sys
import tarfile
import textwrap
from pathlib import Path

import numpy as np
import pytest

import rl_transport as rt

RELEASES = {"format 1": "de87d08", "format 2": "d3deade"}
PRELUDE = """
import sys, numpy as np, rl_transport as rt
run = rt.connect(sys.argv[1], "run", heartbeat_timeout=1)
def pause():
    print("ready", flush=True)
    input()
"""


@pytest.fixture(scope="module", params=RELEASES.values(), ids=RELEASES)
def released_source(tmp_path_factory, request):
    command = ["git", "archive", request.param, "rl_transport"]
    found = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if found.returncode:
        pytest.skip(f"this checkout's history lacks commit {request.param}")
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(found.stdout)) as archive:
        archive.extraction_filter = lambda member, path: member
        archive.extractall(directory)
    return directory


@pytest.fixture
def redis(start_redis):
    return start_redis()


@pytest.fixture
def released(released_source, redis):
    """Starts a program on the released code, and returns when that has called `pause`."""
    started = []

    def start(program):
        process = subprocess.Popen(
            [sys.executable, "-c", PRELUDE + textwrap.dedent(program), redis.url],
            cwd=released_source,
            env={**os.environ, "PYTHONPATH": str(released_source)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        started.append(process)
        assert process.stdout.readline() == "ready\n"
        return process

    yield start
    for process in started:
        process.kill()
        process.communicate()


def contents(client):
    return {key: client.dump(key) for key in client.keys("rlt:*:queue:*")}


def test_a_killed_job_s_queue_goes_on_where_it_was(released, redis):
    released("""
        queue = rt.Queue(run, "queue", groups=["default", "audit"], via="auto")
        queue.put_many({"obs": np.full(4000 if n % 500 == 0 else 4, n)} for n in range(5000))
        queue.get(1000).ack()
        for _ in range(2):
            queue.get(1500).release()
        held = queue.get(1200)
        queue.get(10, group="audit").ack()
        pause()
    """).kill()
    with rt.connect(redis.url, "run") as run:
        queue = rt.Queue(run, "queue")
        assert queue.groups() == {"default": 4000, "audit": 4990}
        queue.put({"obs": np.full(4, 5000)})
        with queue.get(4001, timeout=0) as batch:
            assert [value["obs"][-1] for value in batch.values] == list(range(1000, 5001))
            assert [item.attempt for item in batch] == [4] * 1200 + [3] * 300 + [1] * 2501
        with queue.get(4991, group="audit", timeout=0) as batch:
            assert batch.keys == list(range(11, 5002))
        stats = queue.stats()
        assert (stats["consumed"], stats["items"], stats["bytes"]) == (5001, 0, 0)


def test_shared_memory_claims_and_a_finish_outlast_the_upgrade(released, redis):
    released("""
        fetcher, publisher = rt.TrainerFetcher(run), rt.RolloutPublisher(run, 0, 1)
        fetcher.request(range(3))
        for number in publisher.requests():
            if number == 2:
                break
            publisher.store(np.full(10**5, number), number=number)
        rt.Weights(run, via="shm").publish(np.arange(5))
        queue = rt.Queue(run, "queue")
        queue.put("last")
        queue.finish()
        pause()
    """).kill()
    with rt.connect(redis.url, "run") as run:
        batch = rt.TrainerFetcher(run).fetch(range(2), timeout=0)
        assert [(item.via, item.value[-1]) for item in batch] == [("shm", 0), ("shm", 1)]
        assert rt.RolloutPublisher(run, 0, 1).wanted() == [2]
        assert rt.Weights(run).latest(timeout=0).value.tolist() == list(range(5))
        assert [batch.values for batch in rt.Queue(run, "queue").batches(5)] == [["last"]]


def test_a_run_that_the_release_is_using_is_left_to_it(released, redis):
    process = released("""
        queue = rt.Queue(run, "queue")
        pause()
        queue.put("still working")
        print(queue.get().values)
    """)
    with pytest.raises(rt.ConfigMismatch, match=f"earlier version.*process {process.pid}"):
        rt.connect(redis.url, "run")
    assert process.communicate("\n")[0] == "['still working']\n"


def test_the_release_cannot_change_an_upgraded_run(released, redis):
    process = released("""
        queue = rt.Queue(run, "queue")
        queue.put_many(range(10))
        batch = queue.get(4)
        pause()
        join = lambda: rt.connect(sys.argv[1], "run")
        for call in (queue.stats, run.status, batch.ack, lambda: queue.put(0), queue.clear, join):
            try:
                call()
            except rt.TransportError as error:
                print(type(error).__name__)
    """)
    process.send_signal(signal.SIGSTOP)
    with rt.connect(redis.url, "run") as run:
        queue = rt.Queue(run, "queue")
        with rt.Queue(run, "queue") as other:
            other.get(6)
        before = contents(redis.client)  # with a seat that has left, which `stats` would deal with
        process.send_signal(signal.SIGCONT)
        assert process.communicate("\n")[0].split()[-4:] == ["ConfigMismatch"] * 4
        assert contents(redis.client) == before
        assert queue.get(10, timeout=0).values == list(range(10))


def test_an_observer_reads_a_run_of_the_release_without_upgrading_it(released, redis):
    process = released("""
        queue = rt.Queue(run, "queue", groups=["default"])
        queue.put_many([{"obs": np.ones(3)}] * 2)
        pause()
        print(len(queue.get(2)))
    """)
    before = contents(redis.client)
    with rt.Observer(redis.url) as observer:
        (entry,) = observer.status("run")["objects"]
        (part,) = observer.peek("run", "queue")["parts"]
    assert (entry["stats"]["depth"], part["structure"]["children"][0]["shape"]) == (2, [3])
    assert contents(redis.client) == before
    assert process.communicate("\n")[0] == "2\n"
