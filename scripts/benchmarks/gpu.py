"""GPU tensors from one process to another on the same GPU, beside what bounds that from each side.

Two tensors are in flight at a time. The reader has a usable GPU tensor before it answers, and the
writer may change its own as soon as it has sent it. The bare copy and the host round trip stay
within one process, which flatters them. A model's weights go one version at a time, and the reader
copies them into tensors of its own.
"""

import argparse
import contextlib
import functools
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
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
_LAYERS = 100

_Transfers = Callable[[int], None]
_Model = dict[str, Any]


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


def _across(
    send: Callable[[], object], pipe: Connection, count: int, in_flight: int = _IN_FLIGHT
) -> None:
    for index in range(count + in_flight):
        if index >= in_flight and not harness.answer(pipe):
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


def _model(megabytes: int, value: int) -> _Model:
    """Layers of two matrices and a small vector, in bfloat16."""
    sizes = megabytes * 10**6 // (3 * _LAYERS), megabytes * 10**6 // (6 * _LAYERS), 2048
    return {
        f"{layer}.{at}": torch.full((size,), value, dtype=torch.bfloat16).to("cuda")
        for layer in range(_LAYERS)
        for at, size in enumerate(sizes)
    }


def _fill(model: _Model, source: _Model) -> None:
    for name, tensor in model.items():
        tensor.copy_(source[name])


def _take_mark(model: _Model) -> bool:
    last = model[f"{_LAYERS - 1}.0"][-1]
    has_mark = int(last) == _MARK
    last.zero_()
    return has_mark


def _follow_ours(pipe: Connection, url: str, megabytes: int) -> None:
    model = _model(megabytes, 0)
    with rt.connect(url) as run, rt.Weights(run) as weights:
        pipe.send("ready")
        for version in itertools.count():
            via = weights.latest(into=model, min_version=version).via
            pipe.send(via == "cuda" and _take_mark(model))


def _follow_torch(pipe: Connection, queue: Any, megabytes: int) -> None:
    model = _model(megabytes, 0)
    while True:
        _fill(model, queue.get())
        pipe.send(_take_mark(model))


@contextlib.contextmanager
def _our_weights(model: _Model, megabytes: int, url: str) -> Iterator[_Transfers]:
    with (
        harness.clean_slate(url),
        rt.connect(url, max_gpu_bytes=max(2**32, 6 * megabytes * 10**6)) as run,
        rt.Weights(run, via="cuda") as weights,
        harness.child(_follow_ours, url, megabytes) as pipe,
    ):
        harness.answer(pipe)
        yield functools.partial(_across, lambda: weights.publish(model), pipe, in_flight=1)


@contextlib.contextmanager
def _torch_weights(model: _Model, megabytes: int) -> Iterator[_Transfers]:
    def send() -> None:
        queue.put({name: tensor.clone() for name, tensor in model.items()})

    queue = torch.multiprocessing.get_context("forkserver").Queue()
    with contextlib.closing(queue), harness.child(_follow_torch, queue, megabytes) as pipe:
        yield functools.partial(_across, send, pipe, in_flight=1)


def _rates(transfers: _Transfers, seconds: float, rounds: int) -> list[float]:
    """Transfers per second."""

    def rate(count: int) -> float:
        start = time.perf_counter()
        transfers(count)
        return count / (time.perf_counter() - start)

    transfers(2 * _IN_FLIGHT)  # starts CUDA in the reader, and opens the handles
    count = max(2 * _IN_FLIGHT, round(rate(2 * _IN_FLIGHT) * seconds))
    return [rate(count) for _ in range(rounds)]


def _report(
    title: str,
    systems: dict[str, AbstractContextManager[_Transfers]],
    megabytes: int,
    options: argparse.Namespace,
) -> dict[str, list[float]]:
    rates = {}
    for name, system in systems.items():  # one at a time, since each holds much GPU memory
        with system as transfers:
            found = _rates(transfers, options.seconds, options.rounds)
        rates[name] = [rate * megabytes for rate in found]
        torch.cuda.empty_cache()
    harness.report(title, "MB/s", rates, [TORCH_QUEUE, HOST, BARE])
    return rates


def _compare_models(url: str, megabytes: int, options: argparse.Namespace) -> None:
    model, target = _model(megabytes, _MARK), _model(megabytes, 0)
    systems: dict[str, AbstractContextManager[_Transfers]] = {
        COPIED: _our_weights(model, megabytes, url),
        TORCH_QUEUE: _torch_weights(model, megabytes),
        HOST: _local(lambda: _fill(target, {name: t.to("cpu") for name, t in model.items()})),
        BARE: _local(lambda: _fill(target, model)),
    }
    _report(f"model of {megabytes} MB", systems, megabytes, options)


def _compare(url: str, megabytes: int, options: argparse.Namespace) -> None:
    tensor = torch.full((megabytes * 10**6,), _MARK, dtype=torch.uint8).to("cuda")
    target = tensor.clone()
    systems: dict[str, AbstractContextManager[_Transfers]] = {
        COPIED: _ours(tensor, url, copy=True),
        VIEWED: _ours(tensor, url, copy=False),
        TORCH_QUEUE: _torch_queue(tensor),
        HOST: _local(lambda: tensor.to("cpu").to("cuda")),
        BARE: _local(lambda: target.copy_(tensor)),
    }
    rates = _report(f"{megabytes} MB", systems, megabytes, options)
    if megabytes in GOALS:
        ours, yardstick, least = GOALS[megabytes]
        ratio = harness.ratio(rates[ours], rates[yardstick])
        verdict = "met" if ratio >= least else "missed"
        print(f"goal: {ours} at {least:g} x {yardstick} on an H100; here {ratio:.2f} x, {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="*", default=[1, 64, 1000])
    parser.add_argument("--models", type=int, nargs="*", default=[1000], help="in megabytes")
    parser.add_argument("--seconds", type=float, default=0.5, help="of one round")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if min([*options.megabytes, *options.models, options.rounds]) < 1:
        parser.error("--megabytes, --models and --rounds must be at least 1")
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no NVIDIA GPU, which this benchmark needs")
    harness.preload("torch", "rl_transport")
    print(f"{torch.cuda.get_device_properties(0).name}, torch {torch.__version__}")
    with harness.redis_server() as url:
        for megabytes in options.megabytes:
            _compare(url, megabytes, options)
        for megabytes in options.models:
            _compare_models(url, megabytes, options)


if __name__ == "__main__":
    main()
