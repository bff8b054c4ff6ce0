"""A language model from two FSDP2 ranks to four readers on a second host, over 1 Gbit/s.

Redis is on the trainer's host. The second host is a shared-memory directory of its own. Systems
that cannot take shards get the gathered model on rank 0, and gathering is not timed.
"""

import argparse
import contextlib
import datetime
import io
import os
import socket
import statistics
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import redis
import xxhash

from scripts.benchmarks import gigabit
from scripts.benchmarks.harness import PROCESSES, answer, redis_server
from scripts.benchmarks.models import FOLDER, language_model

RANKS, READERS = 2, 4
RELEASE = "de87d08"
ROOT = Path(__file__).parents[2]


class Setup(NamedTuple):
    system: str
    url: str
    folder: str
    is_large: bool = False
    learning_rate: float = 0.0

    def weights(self, url: str, **options: Any) -> Any:
        if self.system == "release":
            sys.path.insert(0, f"{self.folder}/release")
        import rl_transport as rt

        if self.system == "release":
            return rt.Weights(rt.connect(url))
        return rt.Weights(rt.connect(url), delta=self.system == "deltas", **options)

    def broadcast_group(self, place: int) -> Any:
        import torch.distributed as dist

        options = dist.ProcessGroupGloo._Options()
        # Of two ranks, the one with the higher address connects to the other, over the link.
        address = "127.0.0.3" if place else gigabit.FAR
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]
        options._timeout = datetime.timedelta(minutes=5)
        store = dist.FileStore(f"{self.folder}/broadcast", 1 + READERS)
        return dist.ProcessGroupGloo(store, place, 1 + READERS, options)


def digest(tensors: Any) -> str:
    import torch

    hasher = xxhash.xxh3_128()
    for _, tensor in tensors:
        hasher.update(tensor.detach().reshape(-1).view(torch.uint8).numpy())
    return hasher.hexdigest()


def broadcast(group: Any, model: dict[str, Any]) -> None:
    for work in [
        group.broadcast(tensor, 0) for name, tensor in model.items() if "head" not in name
    ]:
        work.wait()


def sender(setup: Setup, rank: int) -> Callable[[Any, dict[str, Any]], object]:
    """The result takes a function that gives this rank's shards, and the gathered model."""
    if setup.system in ("whole", "deltas"):
        weights = setup.weights(setup.url, rank=rank, world_size=RANKS)
        return lambda shards, gathered: weights.publish(shards())
    if rank:
        return lambda shards, gathered: None
    if setup.system == "release":
        released = setup.weights(setup.url)
        return lambda shards, gathered: released.publish(gathered)
    if setup.system == "gloo":
        group = setup.broadcast_group(0)
        return lambda shards, gathered: broadcast(group, gathered)
    from safetensors.torch import save_file

    listener, path = socket.create_server((gigabit.FAR, 7000)), f"{setup.folder}/near/model"

    def serve_file(shards: Any, gathered: dict[str, Any]) -> None:
        save_file({name: each for name, each in gathered.items() if "head" not in name}, path)
        with listener.accept()[0] as peer, open(path, "rb") as file:
            peer.sendfile(file)

    return serve_file


def train(parent: Connection, setup: Setup, rank: int) -> None:
    import torch
    import torch.distributed as dist
    import transformers
    from torch.distributed.fsdp import fully_shard

    os.environ.update(RL_TRANSPORT_SHM_DIR=f"{setup.folder}/near", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{setup.folder}/fsdp", rank=rank, world_size=RANKS)
    dtype = torch.float32 if setup.learning_rate else torch.bfloat16
    model, send = language_model(setup.is_large, dtype, is_trained=True), sender(setup, rank)
    mesh = dist.device_mesh.init_device_mesh("cpu", (RANKS,))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=setup.learning_rate)
    text = (ROOT / "docs" / "guarantees.md").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(FOLDER)(text, return_tensors="pt").input_ids
    batches = iter(tokens[0].split(64)[rank::RANKS])
    torch.manual_seed(rank)

    def shards() -> Any:
        state = model.state_dict()
        cast = ((name, each.to(torch.bfloat16)) for name, each in state.items())
        return cast if setup.learning_rate else state

    def own_bits() -> list[Any]:
        local = (each.detach().to_local().to(torch.bfloat16) for each in model.parameters())
        return [each.view(torch.int16).view(-1) for each in local]

    while True:
        share = parent.recv()
        if setup.learning_rate:
            before, batch = own_bits(), next(batches)[None]
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            changed = sum(
                int((old != new).sum()) for old, new in zip(before, own_bits(), strict=True)
            )
            share = changed / sum(map(len, before))
        else:
            for bits in own_bits():  # by one unit in the last place, as a small step changes them
                at = (torch.rand(len(bits)) < share).nonzero()[:, 0]
                bits[at] += torch.randint(2, at.shape, dtype=torch.int16) * 2 - 1
        gathered = {name: each.full_tensor() for name, each in dict(shards()).items()}
        parent.send((digest(gathered.items()), share))
        parent.recv()
        send(shards, gathered)
        del gathered


def receiver(setup: Setup, place: int, model: Any, barrier: Any) -> Callable[[str], Any]:
    """The result brings the next version into the model."""
    import torch

    state = model.state_dict()
    if setup.system == "gloo":
        group = setup.broadcast_group(1 + place)
        return lambda how: broadcast(group, state)

    def from_file(how: str) -> None:
        from safetensors.torch import load_model

        path = f"{setup.folder}/far/model"
        if place == 0:  # once for the host, as a network file system's cache would have it
            with socket.create_connection((gigabit.FAR, 7000)) as peer, open(path, "wb") as file:
                while data := peer.recv(2**20):
                    file.write(data)
        barrier.wait()
        load_model(model, path)

    if setup.system == "safetensors":
        return from_file
    weights = setup.weights(setup.url.replace("127.0.0.1", gigabit.FAR))

    def read(how: str) -> None:
        wanted = (weights.version or 0) + 1
        if how == "into":
            weights.latest(into=model, min_version=wanted)
            return
        with weights.open(min_version=wanted) as version, torch.no_grad():
            for name, tensor in version.tensors():
                state[name].copy_(tensor)

    return read


def private_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) * 1024


def read(parent: Connection, setup: Setup, place: int, barrier: Any) -> None:
    import torch

    os.environ["RL_TRANSPORT_SHM_DIR"] = f"{setup.folder}/far"
    torch.set_num_threads(1)
    model = language_model(setup.is_large, torch.bfloat16, is_trained=False)
    receive = receiver(setup, place, model, barrier)
    parent.send(os.getpid())
    while True:
        receive(parent.recv())
        parent.send(time.monotonic())
        parent.recv()
        parent.send(digest(model.state_dict().items()))


class Result(NamedTuple):
    seconds: float
    link_bytes: int
    out_of_redis: int
    into_redis: int
    extra_memory: int
    changed: float


@contextlib.contextmanager
def job(system: str, url: str, **options: Any) -> Iterator[Callable[..., Result]]:
    """Yields a function that changes a share of the elements, and measures one version."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        for name in ("near", "far"):
            os.mkdir(f"{folder}/{name}")
        if system == "release":
            archive = subprocess.check_output(["git", "archive", RELEASE, "rl_transport"], cwd=ROOT)
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                files.extractall(f"{folder}/release")
        client = stack.enter_context(redis.from_url(url))
        stack.callback(client.flushall)
        setup, barrier = Setup(system, url, folder, **options), PROCESSES.Barrier(READERS)

        def start(role: Callable[..., None], *arguments: Any) -> Connection:
            ours, theirs = PROCESSES.Pipe()
            process = PROCESSES.Process(target=role, args=(theirs, setup, *arguments))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            return ours

        ranks = [start(train, rank) for rank in range(RANKS)]
        readers = [start(read, place, barrier) for place in range(READERS)]
        pids = [answer(reader, 300) for reader in readers]
        at_first = {pid: private_bytes(pid) for pid in pids}

        def counters() -> list[int]:
            stats = client.info("stats")
            traffic = stats["total_net_output_bytes"], stats["total_net_input_bytes"]
            return [gigabit.bytes_carried(), *traffic]

        def tell(pipes: list[Connection], message: Any) -> None:
            for pipe in pipes:
                pipe.send(message)

        def measure(share: float, how: str = "into") -> Result:
            tell(ranks, share)
            (expected, changed), _ = (answer(rank, 300) for rank in ranks)
            done, peaks, before = threading.Event(), [0], counters()

            def watch_memory() -> None:
                while not done.wait(0.01):
                    peaks.extend(private_bytes(pid) - at_first[pid] for pid in pids)

            threading.Thread(target=watch_memory, daemon=True).start()
            started = time.monotonic()
            tell(ranks, "publish")
            tell(readers, how)
            seconds = max(answer(reader, 300) for reader in readers) - started
            done.set()
            traffic = [now - then for now, then in zip(counters(), before, strict=True)]
            tell(readers, "compare")
            if any(answer(reader) != expected for reader in readers):
                raise AssertionError("a reader's model differs from the trainer's")
            return Result(seconds, *traffic, max(peaks), changed)

        yield measure


def show(name: str, results: list[Result], model_bytes: int) -> float:
    seconds, *traffic, _, changed = map(statistics.median, zip(*results, strict=True))
    shares = [count / model_bytes for count in traffic]
    cells = [
        f"{each:.2f}" if each > 0.5 else f"1/{1 / each:.0f}" if each > 1e-4 else ""
        for each in shares
    ]
    memory = max(result.extra_memory for result in results) / 1e6
    line = f"{name:<30}{changed:>9.2%}{seconds:>9.2f}" + "".join(f"{cell:>14}" for cell in cells)
    print(f"{line}{memory:>12.0f}", flush=True)
    return seconds


def main() -> None:
    parts = ("release", "whole", "deltas", "adam", "gloo", "safetensors", "large")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    rounds, size, seconds = range(options.rounds), 269_030_016, {}
    gigabit.set_up()
    with redis_server(gigabit.FAR) as url:
        titles = "".join(f"{each:>14}" for each in ("on the link", "out of Redis", "into Redis"))
        print(f"\n{'traffic in models':<30}{'changed':>9}{'seconds':>9}{titles}{'reader, MB':>12}")
        for system in [each for each in options.only if each not in ("adam", "large")]:
            with job(system, url) as measure:
                measure(0.0)
                seconds[system] = show(system, [measure(0.01) for _ in rounds], size)
                if system == "deltas":
                    show(system, [measure(0.03) for _ in rounds], size)
                    show("deltas, tensors()", [measure(0.01, "tensors") for _ in rounds], size)
        for rate in (1e-6, 1e-5) if "adam" in options.only else ():
            with job("deltas", url, learning_rate=rate) as measure:
                measure(0.0)
                show(f"deltas, AdamW at {rate:g}", [measure(0.0) for _ in rounds], size)
        if "large" in options.only:
            with job("deltas", url, is_large=True) as measure:
                size = 1_984_931_840
                show("2 GB, whole", [measure(0.0)], size)
                for how in ("into", "tensors"):
                    show(f"2 GB, deltas, {how}", [measure(0.01, how)], size)
    if {"release", "deltas"} <= seconds.keys():
        speed = seconds["release"] / seconds["deltas"]
        print(f"\nWith 1% changed, deltas are {speed:.1f} times as fast as the first release")


if __name__ == "__main__":
    main()
