"""GPU tensors from one process to another on the same GPU, beside what bounds that from each side.

Two tensors are in flight at a time. The reader has a usable GPU tensor before it answers, and the
writer may change its own as soon as it has sent it. The bare copy and the host round trip stay
within one process, which flatters them.
"""

import argparse
import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.multiprocessing

import rl_transport as rt
from scripts.benchmarks import harness

COPIED, VIEWED = "rl_transport", "rl_transport copy=False"
TORCH_QUEUE, HOST, BARE = "torch Queue", "host round trip", "bare copy"
GOALS = {64: (COPIED, HOST, 20.0), 1000: (VIEWED, BARE, 0.5)}
"""For an H100, by megabytes: a system, its yardstick, and the least ratio."""

_IN_FLIGHT = 2
_MARK = 7

_Transfers = Callable[[int], None]


def _read_ours(pipe: Connection, url: str, copy: bool) -> None:
    with rt.connect(url) as run, rt.Queue(run, "tensors") as queue:
        while True:
            with queue.get(copy=copy) as batch:
                arrived = batch[0].via == "cuda" and int(batch[0].value[-1]) == _MARK
            del batch
            pipe.send(arrived)


def _read_torch(pipe: Connection, queue: Any) -> None:
    while True:
        pipe.send(int(queue.get()[-1]) == _MARK)


def _across(send: Callable[[], object], pipe: Connection, count: int) -> None:
    for index in range(count + _IN_FLIGHT):
        if index >= _IN_FLIGHT and not harness.answer(pipe):
            raise RuntimeError("a tensor has arrived changed, or through host memory")
        if index < count:
            send()


@contextlib.contextmanager
def _ours(tensor: Any, url: str, copy: bool) -> Iterator[_Transfers]:
    with (
        harness.clean_slate(url),
        rt.connect(url, max_gpu_bytes=max(2**32, 5 * len(tensor))) as run,
        rt.Queue(run, "tensors", via="cuda", max_bytes=max(2**31, 4 * len(tensor))) as queue,
        harness.child(_read_ours, url, copy) as pipe,
    ):
        yield functools.partial(_across, lambda: queue.put(tensor), pipe)


@contextlib.contextmanager
def _torch_queue(tensor: Any) -> Iterator[_Transfers]:
    queue = torch.multiprocessing.get_context("forkserver").Queue()
    with contextlib.closing(queue), harness.child(_read_torch, queue) as pipe:
        yield functools.partial(_across, lambda: queue.put(tensor.clone()), pipe)


@contextlib.contextmanager
def _local(copy: Callable[[], object]) -> Iterator[_Transfers]:
    def transfers(count: int) -> None:
        for _ in range(count):
            copy()
        torch.cuda.synchronize()

    yield transfers


def _rates(transfers: _Transfers, seconds: float, rounds: int) -> list[float]:
    """Transfers per second."""

    def rate(count: int) -> float:
        start = time.perf_counter()
        transfers(count)
        return count / (time.perf_counter() - start)

    transfers(2 * _IN_FLIGHT)  # starts CUDA in the reader, and opens the handles
    count = max(2 * _IN_FLIGHT, round(rate(2 * _IN_FLIGHT) * seconds))
    return [rate(count) for _ in range(rounds)]


def _compare(url: str, megabytes: int, seconds: float, rounds: int) -> None:
    tensor = torch.full((megabytes * 10**6,), _MARK, dtype=torch.uint8).to("cuda")
    target = tensor.clone()
    systems = {
        COPIED: _ours(tensor, url, copy=True),
        VIEWED: _ours(tensor, url, copy=False),
        TORCH_QUEUE: _torch_queue(tensor),
        HOST: _local(lambda: tensor.to("cpu").to("cuda")),
        BARE: _local(lambda: target.copy_(tensor)),
    }
    rates = {}
    for name, system in systems.items():  # one at a time, since each holds much GPU memory
        with system as transfers:
            rates[name] = [rate * megabytes for rate in _rates(transfers, seconds, rounds)]
        torch.cuda.empty_cache()
    harness.report(f"{megabytes} MB", "MB/s", rates, [TORCH_QUEUE, HOST, BARE])
    if megabytes in GOALS:
        ours, yardstick, least = GOALS[megabytes]
        ratio = harness.ratio(rates[ours], rates[yardstick])
        verdict = "met" if ratio >= least else "missed"
        print(f"goal: {ours} at {least:g} x {yardstick} on an H100; here {ratio:.2f} x, {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[1, 64, 1000])
    parser.add_argument("--seconds", type=float, default=0.5, help="of one round")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if min(options.megabytes) < 1 or options.rounds < 1:
        parser.error("--megabytes and --rounds must be at least 1")
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no NVIDIA GPU, which this benchmark needs")
    harness.preload("torch", "rl_transport")
    print(f"{torch.cuda.get_device_properties(0).name}, torch {torch.__version__}")
    with harness.redis_server() as url:
        for megabytes in options.megabytes:
            _compare(url, megabytes, options.seconds, options.rounds)


if __name__ == "__main__":
    main()
