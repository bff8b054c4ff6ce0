"""What a test's process can be told to do, on a GPU or on the stand-in alike."""

import logging
import logging.handlers

import numpy as np
import torch

import rl_transport as rt
from rl_transport._payload.cuda import driver
from rl_transport._run import membership
from rl_transport._values.codec import gpu
from tests.cuda import standin

SIZE = 100_000


def episode(number, size=SIZE):
    frames = torch.full((size // 4,), number, dtype=torch.int32).to("cuda")
    return {"frames": frames, "rewards": np.full(3, number), "done": torch.ones(2), "id": number}


def summary(item):
    """The episode's number (None for a mixture), its carrier, and where its frames are."""
    value = item.value.get("cell", item.value)
    number = value["id"]
    whole = (value["frames"] == number).all() and (value["rewards"] == number).all()
    return number if whole else None, item.via, gpu.uuid_of(value["frames"])


class Actor:
    def __init__(self, url, name, options, standin_arguments):
        if standin_arguments:
            standin.install(*standin_arguments)
        membership._UPKEEP_SECONDS = 0.1  # how soon readers let go, which many tests wait for
        self._log = logging.handlers.BufferingHandler(10**6)
        self._log.setLevel(logging.WARNING)
        logging.getLogger("rl_transport").addHandler(self._log)
        self._count_exported_memory()
        self.run = rt.connect(url, name, **options)
        self.batches = []

    def _count_exported_memory(self):
        self._sizes, self._peak = {}, 0
        allocate, free = driver.allocate, driver.free

        def counted_allocate(device, size):
            address, handle = allocate(device, size)
            self._sizes[address] = size
            self._peak = max(self._peak, self.exported())
            return address, handle

        def counted_free(device, address):
            free(device, address)
            del self._sizes[address]

        driver.allocate, driver.free = counted_allocate, counted_free

    def exported(self):
        return sum(list(self._sizes.values()))

    def peak(self):
        return self._peak

    def warnings(self):
        return [record.getMessage() for record in self._log.buffer]

    def calls(self):
        return standin.calls

    def gpus(self):
        return list(gpu.visible())

    def start_cuda(self):
        torch.zeros(1).to("cuda")

    def has_started_cuda(self):
        return torch.cuda.is_initialized()

    def open_writer(self, kind="episodes", via="auto"):
        self.kind = kind
        if kind == "episodes":
            self.writer = rt.RolloutPublisher(self.run, 0, 1, via=via)
        else:
            self.writer = self._open(via=via)

    def open_reader(self, kind="episodes"):
        self.kind = kind
        self.reader = rt.TrainerFetcher(self.run) if kind == "episodes" else self._open()

    def _open(self, **options):
        if self.kind == "table":
            return rt.Table(self.run, "table", stages={"train": ["cell"]}, **options)
        if self.kind == "replay":
            return rt.ReplayBuffer(self.run, "replay", max_items=1, **options)
        return {"weights": rt.Weights, "queue": rt.Queue}[self.kind](self.run, self.kind, **options)

    def write(self, number, size=SIZE, **options):
        value, writer = episode(number, size), self.writer
        if self.kind == "episodes":
            writer.store(value, number=number, **options)
        elif self.kind == "table":
            writer.write(writer.allocate(1), {"cell": [value]}, **options)
        else:
            method = {"weights": "publish", "queue": "put", "replay": "add"}[self.kind]
            getattr(writer, method)(value, **options)
        value["frames"].fill_(-1)  # the caller may change its tensors at once

    def _next(self, number, timeout=30, **options):
        reader, options = self.reader, {"timeout": timeout, **options}
        if self.kind == "episodes":
            return reader.fetch([number], **options)
        if self.kind == "table":
            return reader.take("train", 1, **options)
        if self.kind == "weights":
            return [reader.latest(**options)]
        return (reader.get if self.kind == "queue" else reader.sample)(1, **options)

    def read(self, number, *, keep=False, ack=True, **options):
        batch = self._next(number, **options)
        seen = summary(batch[0])
        if ack and self.kind not in ("weights", "replay"):
            batch.ack()
        if keep:
            self.batches.append(batch)
        return seen

    def kept(self):
        return [summary(batch[0])[0] for batch in self.batches]

    def drop(self):
        self.batches.clear()

    def stats(self):
        return (getattr(self, "reader", None) or self.writer).stats()

    def states(self):
        return [member["state"] for member in self.run.status()["members"]]

    def close(self):
        self.run.close()
