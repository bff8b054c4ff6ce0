"""Servers for the tests of services."""

import contextlib
import os
import threading

import rl_transport as rt

PATIENCE = 30.0


@contextlib.contextmanager
def serving(service, answer=lambda value: value, size=64, **options):
    """Answers on a thread until the block ends. Yields the values that have been handed out."""
    seen = []

    def serve():
        for requests in service.batches(size, **options):
            seen.extend(requests.values)
            requests.reply([answer(value) for value in requests.values])

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield seen
    finally:
        service.close()
        thread.join(PATIENCE)
        assert not thread.is_alive()


def announce(service):
    """Make it a server that takes no request yet."""
    with contextlib.suppress(rt.Timeout):
        next(service.batches(1, timeout=0))
    return service


def echo_with_pid(pipe, url, name, options=None):
    with rt.connect(url, name, **(options or {})) as run, rt.Service(run, "echo") as service:
        pipe.send("ready")
        for requests in service.batches(64):
            with requests:
                if "die" in [value for value in requests.values if isinstance(value, str)]:
                    os._exit(1)
                requests.reply([(value, os.getpid()) for value in requests.values])


def hold(pipe, url, name):
    """Takes one batch and never answers it."""
    with rt.connect(url, name) as run, rt.Service(run, "echo") as service:
        held = next(service.batches(64))
        pipe.send(held.values)
        pipe.recv()
