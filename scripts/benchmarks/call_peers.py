"""What every system in the benchmark of calls does, and the peers: pipes, Ray and TorchRL.

The imports are inside the functions so that any environment can name them.
"""

import contextlib
import functools
import multiprocessing.connection
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from scripts.benchmarks.harness import answer, child

WARM_UP_SECONDS = 0.15
Rates = dict[str, float]
"""Calls a second, by kind of request."""

_SHAPES = {"floats": (17,), "dict": (17,), "image": (4, 84, 84), "camera": (3, 224, 224)}
KINDS = list(_SHAPES)


def request_of(kind: str, caller: int) -> dict[str, Any]:
    shape = _SHAPES[kind]
    observation = np.full(shape, caller, np.float32 if len(shape) == 1 else np.uint8)
    request: dict[str, Any] = {"obs": observation, "reward": np.float32(0)}
    if kind == "dict":
        for arm in "left", "right":
            request[arm] = {name: np.zeros(7, "f4") for name in ("angles", "speeds", "forces")}
        request |= {"mask": np.ones(18, bool), "step": 1}
    return request


def policy(requests: Sequence[Any]) -> list[dict[str, Any]]:
    """It costs next to nothing, so that the transport is what is measured."""
    observations = np.stack([request["obs"] for request in requests])
    return [{"action": row} for row in observations.reshape(len(requests), -1)[:, :6]]


def check(reply: Any, caller: int) -> None:
    if reply["action"].tolist() != [caller] * 6:
        raise AssertionError(f"caller {caller} got the reply {reply}")


def window(seconds: float) -> tuple[float, float]:
    """When all callers start and stop counting. The clock is the same in every process."""
    start = time.monotonic() + WARM_UP_SECONDS
    return start, start + seconds


def count_calls(
    call: Callable[[Any], Any], request: Any, caller: int, start: float, end: float
) -> int:
    count = 0
    while True:
        reply = call(request)
        if (now := time.monotonic()) >= end:
            check(reply, caller)
            return count
        count += now >= start


def call_when_told(
    parent: Connection, call: Callable[[Any], Any], caller: int, make: Any = request_of
) -> None:
    check(call(make("floats", caller)), caller)
    parent.send(None)
    while True:
        kind, *times = parent.recv()
        parent.send(count_calls(call, make(kind, caller), caller, *times))


def rates_of(programs: Sequence[Sequence[Any]], kinds: Sequence[str], seconds: float) -> Rates:
    """Starts a process for each caller's function and arguments, and times them together."""
    rates = {}
    with contextlib.ExitStack() as stack:
        callers = [stack.enter_context(child(*program)) for program in programs]
        for caller in callers:
            answer(caller)
        for kind in kinds:
            times = window(seconds)
            for caller in callers:
                caller.send((kind, *times))
            rates[kind] = sum(map(answer, callers)) / seconds
    return rates


def serve_pipes(parent: Connection, ends: list[Connection]) -> None:
    with contextlib.suppress(EOFError, ConnectionError):  # the callers have been ended
        while True:
            ready: Any = multiprocessing.connection.wait(ends)
            for end, reply in zip(ready, policy([end.recv() for end in ready]), strict=True):
                end.send(reply)


def call_by_pipe(parent: Connection, end: Connection, caller: int) -> None:
    def call(request: Any) -> Any:
        end.send(request)
        return end.recv()

    call_when_told(parent, call, caller)


def pipes(callers: int, kinds: Sequence[str], seconds: float) -> Rates:
    pairs = [multiprocessing.Pipe() for _ in range(callers)]
    with child(serve_pipes, [pair[0] for pair in pairs]):
        programs = [(call_by_pipe, pair[1], number) for number, pair in enumerate(pairs)]
        return rates_of(programs, kinds, seconds)


class _RayActor:
    """As a server it answers one call at a time, since this policy gains nothing from a batch."""

    def act(self, request: Any) -> Any:
        return policy([request])[0]

    def call(self, server: Any, kind: str, caller: int, start: float, end: float) -> int:
        import ray

        def call(request: Any) -> Any:
            return ray.get(server.act.remote(request))

        return count_calls(call, request_of(kind, caller), caller, start, end)


@functools.cache
def _ray_actors(callers: int) -> tuple[Any, Any, list[Any]]:
    from scripts.benchmarks.ray_peers import start_ray

    ray = start_ray()
    server, *others = (ray.remote(num_cpus=0)(_RayActor).remote() for _ in range(1 + callers))
    ray.get([each.call.remote(server, "floats", 0, 0, 0) for each in others])
    return ray, server, others


def ray_actor(callers: int, kinds: Sequence[str], seconds: float) -> Rates:
    ray, server, actors = _ray_actors(callers)

    def rate(kind: str) -> float:
        times = window(seconds)
        counts = [each.call.remote(server, kind, n, *times) for n, each in enumerate(actors)]
        return float(sum(ray.get(counts)) / seconds)

    return {kind: rate(kind) for kind in kinds}


def _as_tensors(kind: str, caller: int) -> Any:
    import torch
    from tensordict import TensorDict

    torch.set_num_threads(1)
    return TensorDict(request_of(kind, caller))


def call_by_slot(parent: Connection, client: Any, caller: int) -> None:
    call_when_told(parent, client, caller, _as_tensors)


def torchrl_server(callers: int, kinds: Sequence[str], seconds: float) -> Rates:
    """Its transport for worker processes, with a slot of a fixed layout for each: floats only."""
    import torch
    from tensordict import TensorDict
    from torchrl.modules.inference_server import InferenceServer, ProcessSlotTransport

    def model(batch: Any) -> Any:
        return batch.set("action", batch["obs"][:, :6])

    transport = ProcessSlotTransport(
        _as_tensors("floats", 0),
        TensorDict(action=torch.zeros(6), policy_version=torch.tensor(0)),
        num_slots=callers,
        ctx=multiprocessing.get_context("forkserver"),
        copy_result=False,
    )
    programs = [(call_by_slot, transport.client(), number) for number in range(callers)]
    with InferenceServer(model, transport, max_batch_size=callers, collect_stats=False):
        return rates_of(programs, kinds, seconds)
