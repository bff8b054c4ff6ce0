"""Each kind of object behind one face, so that a fault can be tried on all of them."""

import rl_transport as rt


class Episodes:
    def __init__(self, run, via="redis"):
        self.handle = rt.TrainerFetcher(run)
        self._run, self._via, self._publisher = run, via, None

    def write(self, number, value):
        self._publisher = self._publisher or rt.RolloutPublisher(self._run, 0, 1, via=self._via)
        self._publisher.store(value, number=number)

    def read(self, number):
        with self.handle.fetch([number], timeout=60) as batch:
            return batch.values[0]


class Weights:
    def __init__(self, run, via="redis"):
        self.handle = rt.Weights(run, via=via)

    def write(self, number, value):
        self.handle.publish(value, version=number)

    def read(self, number):
        return self.handle.latest(min_version=number, timeout=60).value


class Queue:
    def __init__(self, run, via="redis"):
        self.handle = rt.Queue(run, "queue", via=via)

    def write(self, number, value):
        self.handle.put(value)

    def read(self, number):
        with self.handle.get(timeout=60) as batch:
            return batch.values[0]


class Table:
    def __init__(self, run, via="redis"):
        self.handle = rt.Table(run, "table", stages={"train": ["cell"]}, via=via)

    def write(self, number, value):
        self.handle.write([number], {"cell": [value]})

    def read(self, number):
        with self.handle.take("train", 1, timeout=60) as batch:
            return batch.values[0]["cell"]


class Replay:
    def __init__(self, run, via="redis"):
        self.handle = rt.ReplayBuffer(run, "replay", max_uses=1, via=via)

    def write(self, number, value):
        self.handle.add(value)

    def read(self, number):
        return self.handle.sample(1, timeout=60).values[0]


OBJECTS = (Episodes, Weights, Queue, Table, Replay)
