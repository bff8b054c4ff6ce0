"""Every public call that has a timeout, ready to be made on handles that are new."""

import contextlib
import inspect
import itertools
import tempfile

import gymnasium
import numpy as np

import rl_transport as rt
from rl_transport import aio, gym
from rl_transport import torch as rt_torch
from tests.payload.tools import episode

VALUE = episode(0)
"""It is too large for a record, so its bytes are written and read apart from the script."""


STEPS = {"obs": np.random.default_rng(0).random((8, 500)), "reward": np.ones(8)}
STEP = {name: column[0] for name, column in STEPS.items()}


def make_env():
    return gymnasium.make("CartPole-v1")


def names_with_timeout(*modules):
    for module in modules:
        for name in module.__all__:
            found = getattr(module, name)
            functions = {name: found}
            if inspect.isclass(found):
                public = (member for member in dir(found) if not member.startswith("_"))
                functions = {f"{name}.{member}": getattr(found, member) for member in public}
                functions[name] = found.__init__
            for full_name, function in functions.items():
                if inspect.isfunction(function):
                    parameters = inspect.signature(function).parameters
                    # The `options` of `batches` are those of a read, its timeout included.
                    if "timeout" in parameters or full_name.endswith(".batches"):
                        yield full_name


def public_calls():
    """The adapters are left out, since their timeouts mean what their host frameworks say."""
    return set(names_with_timeout(rt, aio, gym, rt_torch))


def _kept(open_handle):
    """Like `cached_property`, whose lock would make all the cases open their handles in turn."""

    def get(self):
        if open_handle not in self.opened:
            self.opened[open_handle] = open_handle(self)
        return self.opened[open_handle]

    return property(get)


class Objects:
    """Opens a handle when it is first named. Other handles have stored what there is to read."""

    def __init__(self, run, url, timeout, *, ranks=False, is_empty=False):
        self.run, self.url, self.timeout = run, url, timeout
        self.opened = {}
        self._ranks = {"rank": 0, "world_size": 2} if ranks else {}
        self._values = [] if is_empty else [VALUE] * 8

    @_kept
    def publisher(self):
        self._trainer = rt.TrainerFetcher(self.run)
        self._trainer.request(range(len(self._values)))
        return rt.RolloutPublisher(self.run, 0, 1, via="redis")

    @_kept
    def fetcher(self):
        for value in self._values:
            self.publisher.store(value)
        return rt.TrainerFetcher(self.run, **self._ranks)

    @_kept
    def weights(self):
        for value in self._values[:1]:
            rt.Weights(self.run, via="redis").publish(value)
        return rt.Weights(self.run, via="redis")

    @_kept
    def published(self):
        weights = rt.Weights(self.run, via="redis")
        weights.publish(VALUE)
        self.weights.latest()
        return weights

    @_kept
    def queue(self):
        other = rt.Queue(self.run, "queue", max_attempts=1)
        if self._values:
            other.put_many(self._values)
            other.get().release()  # This makes a dead letter.
        return rt.Queue(self.run, "queue", **self._ranks)

    @_kept
    def slot(self):
        return self.queue.reserve()

    @_kept
    def table(self):
        other = rt.Table(self.run, "table", stages={"train": ["cell"]})
        if self._values:
            other.write(range(len(self._values)), {"cell": self._values})
        return rt.Table(self.run, "table", **self._ranks)

    @_kept
    def replay(self):
        rt.ReplayBuffer(self.run, "replay").add_many(self._values)
        return rt.ReplayBuffer(self.run, "replay")

    @_kept
    def trajectories(self):
        other = rt.TrajectoryBuffer(self.run, "trajectories")
        if self._values:
            other.writer().extend(STEPS)
            other.flush()
        return rt.TrajectoryBuffer(self.run, "trajectories")

    @_kept
    def pool(self):
        pool = rt.EnvPool(self.run, 2, make_env=make_env, threads=1)
        pool.reset(timeout=60)
        pool.receive(at_least=None, timeout=60)
        return pool

    @_kept
    def envs(self):
        """Its timeout also limits the wait for its environments, which may be too short."""
        while True:
            with contextlib.suppress(rt.Timeout):
                envs = gym.RemoteVectorEnv(
                    self.run, 2, make_env=make_env, threads=1, timeout=self.timeout
                )
                envs.reset()
                return envs

    @_kept
    def service(self):
        return rt.Service(self.run, "service", via="redis")

    @_kept
    def observer(self):
        return rt.Observer(self.url, timeout=self.timeout)


def _then_flush(write):
    def call(handle, timeout):
        write(handle, timeout)
        handle.flush(timeout)

    return call


def _append(buffer, timeout):
    buffer.writer().append(STEP, timeout=timeout)


def _close_writer(buffer, timeout):
    writer = buffer.writer()
    writer.append(STEP, timeout=timeout)
    writer.close(timeout)


def _close_vector_writer(buffer, timeout):
    writer, ends = buffer.vector_writer(8), np.zeros(8, bool)
    writer.append(STEPS, terminated=ends, truncated=ends, timeout=timeout)
    writer.close(timeout)


def _from_dataset(queue, timeout):
    with rt_torch.RolloutDataset(queue, 1, timeout=timeout) as dataset:
        next(iter(dataset))


def _load(queue, timeout):
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as lines:
        print('{"prompt": "1+1"}', file=lines, flush=True)
        rt.load(lines.name, queue, timeout=timeout)


# Each entry names a handle of `Objects`, and gives a function of that handle and a timeout.
READS = {
    "TrainerFetcher.fetch": ("fetcher", lambda h, t: h.fetch([0, 1], timeout=t)),
    "TrainerFetcher.batches": ("fetcher", lambda h, t: next(h.batches(1, timeout=t))),
    "Queue.get": ("queue", lambda h, t: h.get(timeout=t)),
    "Queue.batches": ("queue", lambda h, t: next(h.batches(1, timeout=t))),
    "Table.take": ("table", lambda h, t: h.take("train", 1, timeout=t)),
    "Table.batches": ("table", lambda h, t: next(h.batches("train", 1, timeout=t))),
    "Table.read": ("table", lambda h, t: h.read([0], ["cell"], timeout=t)),
    "Weights.latest": ("weights", lambda h, t: h.latest(timeout=t)),
    "Weights.open": ("weights", lambda h, t: h.open(timeout=t)),
    "Weights.prefetch": ("weights", lambda h, t: h.prefetch(timeout=t)),
    "ReplayBuffer.sample": ("replay", lambda h, t: h.sample(1, timeout=t)),
    "ReplayBuffer.batches": ("replay", lambda h, t: next(h.batches(1, timeout=t))),
    "RolloutDataset": ("queue", _from_dataset),
}
READS_THAT_NEVER_WAIT = {
    "Weights.poll": ("weights", lambda h, t: h.poll(timeout=t)),
    "Weights.get": ("weights", lambda h, t: h.get(1, timeout=t)),
    "Weights.versions": ("weights", lambda h, t: h.versions(timeout=t)),
    "Queue.dead_letters": ("queue", lambda h, t: h.dead_letters(timeout=t)),
    "ReplayBuffer.scan": ("replay", lambda h, t: next(h.scan(timeout=t))),
}
_INDICES = itertools.count(100)
WRITES = {
    "RolloutPublisher.store": ("publisher", lambda h, t: h.store(VALUE, timeout=t)),
    "Weights.publish": ("weights", lambda h, t: h.publish(VALUE, timeout=t)),
    "Queue.put": ("queue", lambda h, t: h.put(VALUE, timeout=t)),
    "Queue.put_many": ("queue", lambda h, t: h.put_many([VALUE] * 2, timeout=t)),
    "Table.write": ("table", lambda h, t: h.write([20], {"cell": [VALUE]}, timeout=t)),
    "Table.add_groups": (
        "table",
        lambda h, t: h.add_groups([next(_INDICES)], {"cell": [VALUE]}, timeout=t),
    ),
    "ReplayBuffer.add": ("replay", lambda h, t: h.add(VALUE, timeout=t)),
    "ReplayBuffer.add_many": ("replay", lambda h, t: h.add_many([VALUE] * 2, timeout=t)),
}
UNCONFIRMED = {
    "RolloutPublisher": ("publisher", lambda h, t: h.store(VALUE, confirm=False, timeout=t)),
    "Queue": ("queue", lambda h, t: h.put(VALUE, confirm=False, timeout=t)),
    "ReplayBuffer": ("replay", lambda h, t: h.add(VALUE, confirm=False, timeout=t)),
}
WRITES |= {
    f"{kind}.flush": (name, _then_flush(write)) for kind, (name, write) in UNCONFIRMED.items()
}
OTHERS = {
    "RolloutPublisher.requests": ("publisher", lambda h, t: next(h.requests(t))),
    "Weights.retain": ("weights", lambda h, t: h.retain(1, timeout=t)),
    "Weights.release": ("weights", lambda h, t: h.release(1, timeout=t)),
    "Weights.follow": ("weights", lambda h, t: next(h.follow(timeout=t))),
    "Weights.wait_loaded": ("published", lambda h, t: h.wait_loaded(1, timeout=t)),
    "Run.begin": ("run", lambda h, t: h.begin(timeout=t)),
    "Queue.reserve": ("queue", lambda h, t: h.reserve(timeout=t)),
    "Table.watch": ("table", lambda h, t: next(h.watch(timeout=t))),
    "TrajectoryBuffer.sample": ("trajectories", lambda h, t: h.sample(1, timeout=t)),
    "TrajectoryBuffer.transitions": ("trajectories", lambda h, t: h.transitions(1, timeout=t)),
    "TrajectoryBuffer.batches": ("trajectories", lambda h, t: next(h.batches(1, timeout=t))),
    "TrajectoryBuffer.sync": ("trajectories", lambda h, t: h.sync(t)),
    "TrajectoryBuffer.flush": ("trajectories", _then_flush(_append)),
    "TrajectoryBuffer.writer, then close": ("trajectories", _close_writer),
    "TrajectoryBuffer.vector_writer, then close": ("trajectories", _close_vector_writer),
    "EnvPool.reset": ("pool", lambda h, t: h.reset(timeout=t)),
    "EnvPool.call": ("pool", lambda h, t: h.call("render_mode", timeout=t)),
    "EnvPool.receive": ("pool", lambda h, t: h.receive(at_least=0, timeout=t)),
    "RemoteVectorEnv": ("envs", lambda h, t: h.reset()),
    "load": ("queue", _load),
    "Observer": ("observer", lambda h, t: h.runs()),
}
ONLY_ONCE = {
    "EnvPool.send": ("pool", lambda h, t: h.send({0: 0}, timeout=t)),
    "EnvPool.receive, with none due": ("pool", lambda h, t: h.receive(timeout=t)),
    "RemoteVectorEnv, in a step": ("envs", lambda h, t: h.step([0, 0])),
    "Queue.reserve, then put": ("slot", lambda h, t: h.put(VALUE, timeout=t)),
    "Service.call": ("service", lambda h, t: h.call(VALUE, timeout=t)),
    "Service.batches": ("service", lambda h, t: next(h.batches(1, timeout=t))),
    "Observer, for the status": ("observer", lambda h, t: h.status()),
}
CLOSES = {
    f"{kind}.close": (name, lambda h, t: h.close(timeout=t))
    for kind, name in {
        "Run": "run",
        "RolloutPublisher": "publisher",
        "TrainerFetcher": "fetcher",
        "Weights": "weights",
        "Queue": "queue",
        "Table": "table",
        "ReplayBuffer": "replay",
        "TrajectoryBuffer": "trajectories",
        "EnvPool": "pool",
        "Service": "service",
    }.items()
}
CLOSES["RemoteVectorEnv.close_extras"] = ("envs", lambda h, t: h.close_extras(t))
