"""The table benchmark's workloads, on `Table` and on TransferQueue.

Every stage is a process. Each system is handed its batches in the form that it takes, made before
the clock starts, and the last stage checks a sum of what it has received.
"""

import contextlib
import statistics
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from scripts.benchmarks import harness, ray_peers

ROWS, GROUP_SIZE = 1024, 8
SOURCE, LAST = "source", "train"
Cells = dict[str, list[np.ndarray]]


@dataclass(frozen=True)
class Workload:
    needs: dict[str, list[str]]
    makes: dict[str, list[str]]
    """For the source and each stage."""
    batch: int
    width: int | None = None
    """Of every cell; None for ragged rows."""

    def lengths(self, column: str) -> np.ndarray:
        random = np.random.default_rng(0)
        if self.width or column == "reward":
            return np.full(self.batch, self.width or 1)
        if column == "prompt":
            return random.integers(64, 512, self.batch // GROUP_SIZE).repeat(GROUP_SIZE)
        return random.integers(128, 2048, self.batch)

    def output(self, stage: str) -> Cells:
        """What the stage writes for each batch."""
        return {
            column: [
                np.ones(length, np.int64 if column in ("prompt", "response") else np.float32)
                for length in self.lengths(column)
            ]
            for column in self.makes[stage]
        }

    @property
    def checksum(self) -> int:
        return sum(int(self.lengths(c).sum()) for c in self.needs[LAST]) * (ROWS // self.batch)


def pipeline(batch: int) -> Workload:
    text = ["prompt", "response"]
    needs = {"rollout": ["prompt"], "reward": text, "reference": text}
    makes = {"rollout": ["response", "logprobs"], "reward": ["reward"], "reference": ["reference"]}
    return Workload(
        {**needs, LAST: [*text, "logprobs", "reward", "reference"]},
        {SOURCE: ["prompt"], **makes, LAST: []},
        batch,
    )


def wide(batch: int) -> Workload:
    columns = [f"field{number}" for number in range(9)]
    return Workload({LAST: columns}, {SOURCE: columns, LAST: []}, batch, width=8192)


class OurTable:
    def __init__(self, url: str, workload: Workload, via: str) -> None:
        self.url, self.workload, self.via = url, workload, via

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        with harness.clean_slate(self.url):
            yield

    def join(self, stage: str) -> Callable[[], float]:
        """Returns what passes one batch through the stage, and gives the last stage's sum."""
        import rl_transport as rt

        workload, output = self.workload, self.workload.output(stage)
        run = rt.connect(self.url)
        table = rt.Table(run, "rows", stages=workload.needs, group_size=GROUP_SIZE, via=self.via)

        def step() -> float:
            if stage == SOURCE:
                table.write(table.allocate(workload.batch), output)
                return 0
            with table.take(stage, workload.batch) as batch:
                if stage != LAST:
                    table.write(batch.keys, output, completes=batch)
                    return 0
                cells = ([row[name] for row in batch.values] for name in workload.needs[LAST])
                return sum(float(cell.sum()) for column in cells for cell in column)

        return step


class TransferQueue:
    """One storage unit, jagged tensors, and its sequential sampler, which keeps these groups whole.

    Its readers poll, every `pause` seconds.
    """

    def __init__(self, url: str, workload: Workload, pause: float) -> None:
        self.workload, self.pause = workload, pause
        self.partition = uuid.uuid4().hex

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        client = ray_peers.start_transfer_queue()
        yield
        client.clear_partition(self.partition)

    def join(self, stage: str) -> Callable[[], float]:
        import torch
        from tensordict import TensorDict

        workload, client = self.workload, ray_peers.join_transfer_queue()

        def column(cells: list[np.ndarray]) -> Any:
            tensors = list(map(torch.from_numpy, cells))
            if len(set(map(len, cells))) == 1:
                return torch.stack(tensors)
            return torch.nested.as_nested_tensor(tensors, layout=torch.jagged)

        made = {name: column(cells) for name, cells in workload.output(stage).items()}
        output = TensorDict(made, workload.batch)

        def step() -> float:
            if stage == SOURCE:
                client.put(output, partition_id=self.partition)
                return 0
            wanted = (workload.needs[stage], workload.batch, self.partition)
            while not (rows := client.get_meta(*wanted, task_name=stage)).size:
                time.sleep(self.pause)
            data = client.get_data(rows)
            if stage != LAST:
                client.put(output, metadata=rows)
                return 0
            client.clear_samples(rows)
            columns = (c.values() if c.is_nested else c for c in data.values())
            return sum(float(values.numpy().sum()) for values in columns)

        return step


def _work(pipe: Connection, system: OurTable | TransferQueue, stage: str) -> None:
    step = system.join(stage)
    pipe.send("ready")
    while pipe.recv():
        pipe.send(sum(step() for _ in range(ROWS // system.workload.batch)))


def measure(make: Callable[[], OurTable | TransferQueue], passes: int) -> float:
    """Rows per second in the median pass of all rows through all stages, after one to warm up."""
    system, seconds = make(), []
    with system.serving(), contextlib.ExitStack() as children:
        stages = system.workload.makes
        pipes = [children.enter_context(harness.child(_work, system, stage)) for stage in stages]
        for pipe in pipes:
            harness.answer(pipe)
        for _ in range(passes + 1):
            started = time.perf_counter()
            for pipe in pipes:
                pipe.send("go")
            total = sum(harness.answer(pipe) for pipe in pipes)
            seconds.append(time.perf_counter() - started)
            if total != system.workload.checksum:
                raise AssertionError(f"the cells add up to {total}, not {system.workload.checksum}")
    return ROWS / statistics.median(seconds[1:])
