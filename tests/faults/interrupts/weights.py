"""Publishing weights, and reading them as a value or into a target."""

import contextlib

import numpy as np

import rl_transport as rt
from tests.faults.interrupts.harness import PATIENCE, Workload
from tests.faults.interrupts.ledger import either_way
from tests.payload.tools import number_in
from tests.signals import Interrupted


def policy(version):
    """It has many layers, so that an interrupt often falls between two of them."""
    return {f"layer {number}": np.full(500, version) for number in range(60)}


def version_in(weights):
    found = {number_in(layer) for layer in weights.values()}
    assert len(found) == 1 and None not in found, f"the weights are a mixture of {found}"
    return found.pop()


class WeightsLatest(Workload):
    def open(self):
        self.writer = rt.Weights(self.run, self.via, keep=2, via=self.via)
        self.reader = rt.Weights(self.run, self.via)
        self.inline_writer = rt.Weights(self.run, self.via, via="inline")
        self.offered = self.confirmed = self.confirmations = 0

    def steps(self):
        return self.publish, self.read

    def publish(self, writer=None):
        self.offered += 1
        publish = (writer or self.writer).publish
        self.call(publish, policy(self.offered), version=self.offered, timeout=PATIENCE)
        self.confirmed = self.offered
        self.confirmations += 1

    def read(self):
        self.check(self.call(self.reader.latest, **either_way()))

    def check(self, item):
        assert version_in(item.value) == item.version == self.reader.version
        assert item.version >= self.confirmed, f"v{item.version} came after v{self.confirmed}"

    def heal(self):
        # Versions that lie in their records push out all that have a payload, unless one is pinned.
        for _ in range(2):
            self.publish(self.inline_writer)
        self.read()
        stats = self.reader.stats()
        assert (stats["items"], stats["dropped"]) == (2, 0), f"{self.via}: {stats}"
        assert self.confirmations <= stats["produced"] <= self.offered, f"{self.via}: {stats}"
        assert stats[f"via_{self.via}"], "the carrier under test was not used"


class WeightsInto(WeightsLatest):
    def open(self):
        super().open()
        self.target = policy(0)
        self.returned = 0

    def read(self):
        while True:
            with contextlib.suppress(Interrupted):
                item = self.call(self.reader.poll, into=self.target, timeout=PATIENCE)
                break
            version_in(self.target)
        if item is None:
            assert self.returned >= self.confirmed, f"v{self.confirmed} was never returned"
        else:
            self.check(item)
            self.returned = item.version
        assert version_in(self.target) == self.returned


class WeightsInPieces(WeightsInto):
    """Deltas, which are also streamed and prefetched."""

    vias = ("redis", "shm")
    share = 0.5

    def open(self):
        super().open()
        self.writer.configure(delta=True)
        self.other = rt.Weights(self.run, self.via)
        self.publish()

    def steps(self):
        return self.publish, self.read, self.stream, lambda: self.call(self.reader.prefetch)

    def publish(self, writer=None):
        if writer is not None:
            writer.configure(delta=False)
        super().publish(writer)

    def stream(self):
        def tensors():
            with self.other.open(timeout=PATIENCE) as version:
                return version.version, dict(version.tensors())

        label, value = self.call(tensors)
        assert version_in(value) == label
