"""One exercise of every kind of object, for every kind of server."""

import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import rl_transport as rt
from tests.envs.support import Echo
from tests.faults.objects import OBJECTS, Weights
from tests.payload.tools import MB, episode, number_in
from tests.support import eventually

SIZES = (800, 100_000, 800, int(2.2 * MB))  # inline, one chunk, inline, three chunks
UNREAD = 4


class Envs:
    def __init__(self, run, via="redis"):
        self.handle = rt.EnvPool(run, 1, make_env=Echo, threads=1, via=via)
        self.handle.reset(timeout=60)
        self.handle.receive(timeout=60)

    def write(self, number, value):
        self.handle.send({0: value})

    def read(self, number):
        return self.handle.receive(timeout=60)[0].observation


KINDS = (*OBJECTS, Envs)


class Flow:
    """Writes numbered values to one object, and reads them while a few are always left stored."""

    def __init__(self, kind, writing, reading):
        self.name = kind.__name__
        self.reader = kind(reading)
        self.writer = self.reader if kind is Envs else kind(writing)
        self.confirmed = 0
        self.deliveries = Counter()
        self._unread = 0 if kind in (Weights, Envs) else UNREAD
        self._missing = set()

    def run(self, stopped):
        for number in itertools.takewhile(lambda _: not stopped.is_set(), itertools.count()):
            self.writer.write(number, episode(number, SIZES[number % len(SIZES)]))
            self.confirmed += 1
            self._missing.add(number)
            self._read_down_to(self._unread)
        self._read_down_to(0)

    def _read_down_to(self, left):
        while len(self._missing) > left:
            value = self.reader.read(min(self._missing))
            number = number_in(value)
            assert number is not None, f"{self.name} gave a mixture of values"
            assert value.nbytes == SIZES[number % len(SIZES)]
            self.deliveries[number] += 1
            self._missing.discard(number)


class Traffic:
    """Keeps every kind of object busy between two members, until the `with` block ends."""

    def __init__(self, writing, reading):
        self.flows = [Flow(kind, writing, reading) for kind in KINDS]
        self._stopped = threading.Event()
        self._pool = ThreadPoolExecutor(len(self.flows))

    def __enter__(self):
        self._running = [self._pool.submit(flow.run, self._stopped) for flow in self.flows]
        return self

    def advance(self):
        """Wait until every object has carried one more value of each size."""
        for flow, running in zip(self.flows, self._running, strict=True):
            goal = flow.confirmed + UNREAD + len(SIZES)
            eventually(lambda f=flow, r=running, g=goal: f.confirmed >= g or r.done(), 90)
            if running.done():
                running.result()

    def __exit__(self, kind, *_):
        self._stopped.set()
        self._pool.shutdown(wait=False)
        for running in self._running if kind is None else ():
            running.result()

    def check(self):
        """Every confirmed value has arrived whole and exactly once."""
        for flow in self.flows:
            assert sorted(flow.deliveries) == list(range(flow.confirmed)), flow.name
            assert set(flow.deliveries.values()) == {1}, flow.name
            stats = flow.reader.handle.stats()
            assert stats["via_redis"] and (flow.name == "Envs" or stats["via_inline"]), flow.name
            assert not stats.get("dropped_lost"), flow.name

    def close(self):
        for flow in self.flows:
            flow.writer.handle.close()
            flow.reader.handle.close()


def exercise(writing, reading):
    with Traffic(writing, reading) as traffic:
        traffic.advance()
    traffic.check()
    traffic.close()


def leftovers(writing, reading, servers, shm):
    """The keys and files that are still there after the run has been deleted."""
    writing.close()
    reading.delete()
    return [key for server in servers for key in server.client.keys("*")] + list(shm.iterdir())
