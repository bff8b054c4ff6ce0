"""A signal handler's exception reaches the caller, however the handler is written."""

import functools
import gc
import random
import signal

import pytest

import rl_transport as rt


class Watchdog:
    def __init__(self, error):
        self.error, self.fired = error, 0

    def __call__(self, *arguments):
        arguments = None  # noqa: F841
        self.fired += 1
        raise self.error("too slow")

    def deleting(self, number, frame):
        del number, frame
        self.fired += 1
        raise self.error("too slow")

    def overwriting(self, number, frame):
        frame = frame.f_lineno
        self.fired += 1
        raise self.error(f"too slow at line {frame}")

    def uninstalling(self, number, frame):
        del frame
        signal.signal(number, signal.SIG_IGN)
        self.fired += 1
        raise self.error("too slow")


HANDLERS = {
    "object": lambda watchdog: watchdog,
    "deleting": lambda watchdog: watchdog.deleting,
    "partial": lambda watchdog: functools.partial(watchdog.overwriting),
    "uninstalling": lambda watchdog: watchdog.uninstalling,
}


def put_until_alarms(pipe, url, run_name, style):
    seen, rng = [], random.Random(0)
    with rt.connect(url, run_name) as run:
        queue = rt.Queue(run, "queue")
        for error in [TimeoutError, ConnectionError, ValueError, IndexError] * 10:
            watchdog = Watchdog(error)
            signal.signal(signal.SIGALRM, HANDLERS[style](watchdog))
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.001, 0.003))
                while not watchdog.fired:
                    queue.put(0)
            except Exception as raised:
                seen.append(type(raised) is error)
    pipe.send(seen)


@pytest.mark.parametrize("style", HANDLERS)
def test_each_exception_of_a_watchdog_comes_out_as_itself(spawn, server, run_name, style):
    assert spawn(put_until_alarms, server.url, run_name, style).receive() == [True] * 40


def finalizers_left_by_connecting(pipe, url, run_name):
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    with rt.connect(url, run_name):
        gc.collect()
        pipe.send([repr(type(each)) for each in gc.garbage if hasattr(type(each), "__del__")])


def test_connecting_leaves_no_finalizer_that_could_swallow_one(spawn, server, run_name):
    assert spawn(finalizers_left_by_connecting, server.url, run_name).receive() == []
