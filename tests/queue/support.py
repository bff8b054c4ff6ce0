"""Short ways to read and count, and handles that live in other processes."""

import numpy as np

import rl_transport as rt
from rl_transport._values.codec import encode

PATIENCE = 20.0
"""For waits that should succeed."""
MOMENT = 0.05
"""For waits that should run out."""


def blob(number, size=1000):
    return np.full(size, number % 251, np.uint8)


def size_of(value):
    return encode(value, False).size


def take(queue, count=1, **options):
    """Read, acknowledge, and return the values."""
    with queue.get(count, timeout=PATIENCE, **options) as batch:
        return batch.values


def drain(queue, **options):
    """Take whatever waits now."""
    return take(queue, 10_000, at_least=0, **options)


def counters(handle, *names):
    stats = handle.stats()
    return tuple(stats[name] for name in names)


def keys_of(server, run_name):
    return sorted(server.client.scan_iter(f"rlt:*{run_name}*", count=10_000))


class _Desk:
    """The far side of `Remote`. It keeps its latest batch, for `ack`."""

    def __init__(self, handle):
        self.handle, self.batch, self.blocks = handle, None, []

    def ack(self):
        self.batch.ack()

    def take(self, *arguments, **options):
        return take(self.handle, *arguments, **options)

    def steps(self, size):
        """The values of each batch until the end."""
        taken = []
        for batch in self.handle.batches(size, timeout=PATIENCE):
            with batch:
                taken.append(batch.values)
        return taken

    def do(self, method, arguments, options):
        result = (getattr(self, method, None) or getattr(self.handle, method))(
            *arguments, **options
        )
        if isinstance(result, rt.Batch):
            self.batch = result
            return result.values
        if method in ("producer", "reserve"):
            return self.blocks.append(result)
        return result


def _serve(pipe, url, run_name, heartbeat_timeout, kind, options):
    with rt.connect(url, run_name, heartbeat_timeout=heartbeat_timeout) as run:
        desk = _Desk(kind(run, **options))
        pipe.send(None)
        while True:
            request = pipe.recv()
            try:
                pipe.send(desk.do(*request))
            except Exception as error:
                pipe.send(error)


class Remote:
    """A handle in a process of its own. A batch comes back as its values."""

    def __init__(self, spawn, *arguments, remote=False):
        self.process = spawn(_serve, *arguments, remote=remote)
        self.result()

    def start(self, method, *arguments, **options):
        self.process.send((method, arguments, options))

    def result(self):
        if isinstance(result := self.process.receive(), Exception):
            raise result
        return result

    def __getattr__(self, method):
        def call(*arguments, **options):
            self.start(method, *arguments, **options)
            return self.result()

        return call


def together(handles, method, *arguments, **options):
    """The same call in every process at once. An error counts as a result."""
    for handle in handles:
        handle.start(method, *arguments, **options)
    return [handle.process.receive() for handle in handles]
