"""Recognisable payloads, and looking at what a run has left behind."""

import time
from pathlib import Path

import numpy as np

import rl_transport as rt

MB = 10**6


def episode(number, size=100_000):
    return np.full(size // 8, number, np.int64)


def number_in(value):
    """The number of a whole episode; None for a mixture."""
    return int(value[0]) if (value == value[0]).all() else None


def numbers_in(batch):
    return [number_in(value) for value in batch.values]


def chunk_keys(server, run_name):
    return server.client.keys(f"rlt:{run_name}:chunk:*")


def files(shm):
    return sorted(path for path in shm.iterdir() if path.is_file())


def segments(shm):
    return [path for path in files(shm) if not path.name.endswith("-token")]


def bytes_used(shm):
    return sum(path.stat().st_blocks * 512 for path in files(shm))


def private_memory():
    """Resident bytes of this process that belong to no file, shared memory included."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) * 1024


def states(run):
    return [member["state"] for member in run.status()["members"]]


def store_and_stay(pipe, url, name, via, count, heartbeat_timeout=30.0):
    run = rt.connect(url, name, heartbeat_timeout=heartbeat_timeout)
    publisher = rt.RolloutPublisher(run, 0, 1, via=via)
    pipe.send([publisher.store(episode(number)) for number in range(count)])
    time.sleep(600)


def serve_fetches(pipe, url, name):
    """Fetches each list of numbers that it is sent, and says what came and how."""
    with rt.connect(url, name) as run, rt.TrainerFetcher(run) as fetcher:
        pipe.send("open")
        while numbers := pipe.recv():
            with fetcher.fetch(numbers, timeout=30) as batch:
                seen = [(number_in(item.value), item.via) for item in batch]
            pipe.send((seen, fetcher.stats()["dropped_lost"]))
