"""What a crowd costs the server, in commands and messages."""

import resource
import sys
import threading

import pytest

import rl_transport as rt
from scripts.benchmarks.crowd import SWITCH_SECONDS, play, wake_ups_of, work_of
from tests.support import eventually

EPISODES = 1000

pytestmark = pytest.mark.usefixtures("no_polling")  # or the counts would depend on the time taken


@pytest.fixture
def server(start_redis):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_SECONDS)
    yield start_redis()
    sys.setswitchinterval(interval)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def start_playing(server, runs):
    """One publisher for each entry of `runs`. Returns their threads once all are waiting."""
    publishers = [rt.RolloutPublisher(run, worker, len(runs)) for worker, run in enumerate(runs)]
    threads = [threading.Thread(target=play, args=(each, 100), daemon=True) for each in publishers]
    for thread in threads:
        thread.start()
    pattern = f"rlt:{{{runs[0].name}}}*requests:*"
    eventually(lambda: len(server.client.pubsub_shardchannels(pattern)) == len(runs), 60)
    return threads


def finish(fetcher, threads):
    fetcher.finish()
    eventually(lambda: not any(thread.is_alive() for thread in threads), 60)


@pytest.mark.slow
def test_an_episode_takes_at_most_twice_the_commands_with_100_times_the_publishers(server, join):
    def commands(count):
        run = join(run=f"crowd-{count}")
        fetcher = rt.TrainerFetcher(run)
        threads = start_playing(server, [run] * count)
        batches = fetcher.batches(EPISODES, timeout=90)
        next(batches).ack()
        work = work_of(server.client, lambda: next(batches).ack())
        assert fetcher.stats()["consumed"] == 2 * EPISODES
        finish(fetcher, threads)
        return work.commands

    assert commands(1000) <= 2 * commands(10)


def test_an_episode_wakes_its_worker_and_the_trainer_and_nobody_else(server, join):
    fetcher = rt.TrainerFetcher(join())
    threads = start_playing(server, [join() for _ in range(30)])
    batches = fetcher.batches(1, timeout=60)
    # A fetcher listens from its first wait on.
    eventually(lambda: next(batches).ack() or server.client.pubsub_shardchannels("*:data"))

    def ten_episodes():
        for _ in range(10):
            next(batches).ack()

    assert 10 <= wake_ups_of(server.client, ten_episodes) <= 20
    finish(fetcher, threads)
