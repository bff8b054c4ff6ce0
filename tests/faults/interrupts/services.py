"""Calling a service."""

import contextlib
import itertools
import threading
from functools import partial

import numpy as np

import rl_transport as rt
from tests.faults.interrupts.harness import PATIENCE, Workload
from tests.payload.tools import number_in


class Calls(Workload):
    """A call must get its own reply, though the replies to interrupted ones are still coming."""

    vias = ("auto", "redis")

    def open(self):
        self.identities = itertools.count()
        server, self.client = (rt.Service(self.run, self.via, via=self.via) for _ in range(2))
        threading.Thread(target=self.echo, args=(server,), daemon=True).start()

    def echo(self, server):
        with contextlib.suppress(rt.TransportError, ValueError):  # the run has been closed
            for requests in server.batches(4):
                requests.reply(requests.values)

    def steps(self):
        return partial(self.ask, 10), partial(self.ask, 10_000)

    def ask(self, width):
        request = np.full(width, identity := next(self.identities))
        assert number_in(self.call(self.client.call, request, timeout=PATIENCE).value) == identity

    def heal(self):
        self.ask(10_000)  # this tells the server that no earlier reply's slot is needed
