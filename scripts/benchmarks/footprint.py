"""The processor time of an idle member, and the private memory that moving one large item takes."""

import argparse
import contextlib
import os
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import rl_transport as rt
from scripts.benchmarks.harness import answer, child, clean_slate, label, redis_server

VARIANTS = [{"via": via, "confirm": c} for via in ("shm", "redis") for c in (True, False)]


def report_idle(url: str, seconds: float) -> None:
    with clean_slate(url), rt.connect(url) as run:
        publisher, fetcher = rt.RolloutPublisher(run, 0, 1), rt.TrainerFetcher(run)
        waits = {
            "connected": lambda: time.sleep(seconds),
            "waiting for a request": lambda: next(publisher.requests(timeout=seconds)),
            "waiting for 20 episodes": lambda: fetcher.fetch(range(20), timeout=seconds),
        }
        for name, wait in waits.items():
            started = time.process_time()
            with contextlib.suppress(rt.Timeout):
                wait()
            print(f"{name:<24} {(time.process_time() - started) / seconds:.3%} of a core")


def send(parent: Connection, url: str, size: int, via: str, confirm: bool) -> None:
    publisher = rt.RolloutPublisher(rt.connect(url), 0, 1, via=via)
    episode = {"obs": np.ones(size, np.uint8)}
    parent.send(os.getpid())
    parent.recv()
    publisher.store(episode, confirm=confirm)
    publisher.flush()
    parent.send("done")
    parent.recv()


def receive(parent: Connection, url: str, size: int) -> None:
    fetcher = rt.TrainerFetcher(rt.connect(url))
    parent.send(os.getpid())
    parent.recv()
    with fetcher.fetch([0]) as batch:
        if np.count_nonzero(batch.values[0]["obs"]) != size:
            raise AssertionError("the episode arrived changed")
    parent.send("done")
    parent.recv()


def private_bytes(pid: int) -> int:
    """Resident memory that is neither a file's nor shared."""
    return int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) * 1024


def peak_rise(process: Connection) -> int:
    """Sampled each millisecond, since the kernel's own peak counts shared memory too."""
    pid = answer(process)
    before = peak = private_bytes(pid)
    process.send("go")
    while not process.poll(0.001):
        peak = max(peak, private_bytes(pid))
    answer(process)
    return max(peak, private_bytes(pid)) - before


def report_memory(url: str, megabytes: int) -> None:
    size = megabytes * 10**6
    print(f"\nPeak rise of private memory, in times the item's {megabytes} MB")
    print(f"{'':<32}{'sender':>8}{'receiver':>10}")
    for variant in VARIANTS:
        with (
            clean_slate(url),
            child(send, url, size, variant["via"], variant["confirm"]) as sender,
            child(receive, url, size) as receiver,
        ):
            sent, received = peak_rise(sender) / size, peak_rise(receiver) / size
        print(f"{label('episodes', variant):<32}{sent:>8.2f}{received:>10.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10.0, help="of each idle wait")
    parser.add_argument("--megabytes", type=int, default=600, help="of the large item")
    options = parser.parse_args()
    with redis_server() as url:
        report_idle(url, options.seconds)
        report_memory(url, options.megabytes)


if __name__ == "__main__":
    main()
