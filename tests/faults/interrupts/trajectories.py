"""A trajectory buffer. Each step whose call returned is stored once, and no other is made up."""

import functools
import itertools

import numpy as np

import rl_transport as rt
from rl_transport._objects.trajectories.snapshots import Scan
from tests.faults.interrupts.harness import PATIENCE, Workload


def steps_with(ids):
    ids = np.array(ids)
    return {"id": ids, "obs": np.repeat(ids[:, None], 200, 1), "reward": np.ones(len(ids))}


class Trajectories(Workload):
    vias = ("redis",)

    def open(self):
        self.buffer = rt.TrajectoryBuffer(self.run, self.via, sampler="prioritized")
        self.writer, self.ids = self.buffer.writer(), itertools.count()
        self.vector = self.buffer.vector_writer(2, autoreset="same_step")
        self.offered, self.returned, self.in_vectors = set(), set(), set()
        self.extend()
        self.buffer.flush()

    def steps(self):
        return self.append, self.extend, self.append_vector, self.end, self.flush, self.learn

    def write(self, method, ids, value):
        self.offered.update(ids)
        self.call(method, value, timeout=PATIENCE)
        self.returned.update(ids)

    def append(self):
        ids = [next(self.ids)]
        self.write(self.writer.append, ids, {n: c[0] for n, c in steps_with(ids).items()})

    def extend(self):
        ids = list(itertools.islice(self.ids, 5))
        self.write(self.writer.extend, ids, steps_with(ids))

    def append_vector(self):
        ids, ends = list(itertools.islice(self.ids, 2)), [True, False]
        self.in_vectors.update(ids)
        append = functools.partial(self.vector.append, terminated=ends, truncated=ends)
        self.write(append, ids, steps_with(ids))

    def end(self):
        self.call(self.writer.end, terminated=True)

    def flush(self):
        self.call(self.buffer.flush, PATIENCE)
        self.call(self.buffer.sync, PATIENCE)

    def learn(self):
        sample = self.call(self.buffer.transitions, 8, timeout=PATIENCE)
        assert (sample.data["obs"] == sample.data["id"][:, None]).all()
        assert self.call(self.buffer.set_priorities, sample.keys, np.random.rand(8) + 0.1) == 8

    def heal(self):
        self.buffer.flush(PATIENCE)
        stored = [n for part in Scan(self.buffer).stretches() for n in part.columns[0].tolist()]
        single = [n for n in stored if n not in self.in_vectors]
        assert single == sorted(single) and len(stored) == len(set(stored))
        assert self.returned <= set(stored) <= self.offered
        self.buffer.clear()
