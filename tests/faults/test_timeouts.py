"""A server that accepts connections and never answers, and connections that have gone deaf."""

import contextlib
import faulthandler
import logging
import os
import resource
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import rl_transport as rt
from tests.envs.support import Echo
from tests.faults import timed_calls
from tests.faults.timed_calls import (
    CLOSES,
    ONLY_ONCE,
    OTHERS,
    READS,
    READS_THAT_NEVER_WAIT,
    UNCONFIRMED,
    WRITES,
    Objects,
)
from tests.proxy import SILENCE, Proxy
from tests.support import eventually, frame_of

TIMEOUT = 1.0
GRACE = 7.0  # A dataset makes two tries of 2 s. A call that ignored its timeout would wait for 10.
PARTS = 4  # The threads of all the cases at once would starve each other on a busy machine.
PAYLOAD_READ = [b"MGET", b"GETRANGE"]
REPEATABLE = READS | READS_THAT_NEVER_WAIT | WRITES | OTHERS
ALL = REPEATABLE | ONLY_ONCE | CLOSES


def start(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def leave_stuck(call):
    """Make a call on another thread, and return when that has stopped moving."""

    def attempt():
        with contextlib.suppress(Exception):
            call()

    def place():
        frame = frame_of(thread.ident)
        return frame and (frame.f_code, frame.f_lasti)

    def stands_still():
        before = place()
        thread.join(0.2)
        return place() == before

    thread = start(attempt)
    eventually(stands_still)


class Case:
    """One call, and how the silence meets it.

    `earlier` is a call made while the server still answers, and `stuck` one without a timeout that
    another thread makes first. With `silent_at`, the silence begins at the first such command.
    """

    def __init__(self, name, timed, *, earlier=None, stuck=None, silent_at=None, **options):
        self.name = name
        self.problem = "was not made"
        self._calls = timed, earlier, stuck
        self._silent_at, self._options = silent_at, options
        self._started = None

    def prepare(self, port, run_name):
        self._proxy = Proxy(port)
        run = rt.connect(self._proxy.url, run_name, reconnect_timeout=60)
        objects = Objects(run, self._proxy.url, TIMEOUT, **self._options)
        self._timed, earlier, self._stuck = (
            call and partial(call[1], getattr(objects, call[0])) for call in self._calls
        )
        self._objects = objects  # Handles that were collected would close themselves.
        if earlier:
            with contextlib.suppress(rt.Timeout):  # Some handles have the short timeout built in.
                self._result = earlier(60)

    def play(self):
        if self._silent_at:
            self._proxy.cut_once(SILENCE, lambda command: command[0] in self._silent_at)
        else:
            self._proxy.go_silent()
        if self._stuck:
            leave_stuck(partial(self._stuck, None))
        self.problem, self._started = "has not returned", time.monotonic()
        try:
            with contextlib.suppress(rt.TransportError):
                self._timed(TIMEOUT)
        except Exception:
            self.problem = f"raised {traceback.format_exc(-2)}"
        else:
            seconds = time.monotonic() - self._started
            if not self._proxy.is_silent:
                self.problem = f"never sent {self._silent_at}"
            else:
                self.problem = f"took {seconds:.1f} s" if seconds > TIMEOUT + GRACE else None

    def await_end(self, thread):
        eventually(lambda: self._started)
        thread.join(max(0, self._started + TIMEOUT + GRACE - time.monotonic()))


def cases():
    for name, call in ALL.items():
        yield Case(f"{name}, as the first call", call)
    for name, call in REPEATABLE.items():
        yield Case(f"{name}, as a later call", call, earlier=call)
        if name != "RemoteVectorEnv":  # Gymnasium's environments are for one thread.
            yield Case(f"{name}, behind another thread", call, stuck=call)
    for name, call in READS.items():
        yield Case(f"{name}, while it waits", call, silent_at=[b"SSUBSCRIBE"], is_empty=True)
    for name, call in (READS | READS_THAT_NEVER_WAIT).items():
        if name not in ("Weights.open", "Weights.prefetch", "Weights.versions"):  # they read none
            yield Case(f"{name}, at the payload", call, silent_at=PAYLOAD_READ)
    for name, call in WRITES.items():
        yield Case(f"{name}, at the payload", call, silent_at=[b"SET"])
    for name in ("TrainerFetcher.fetch", "TrainerFetcher.batches", "Queue.get", "Table.take"):
        rank = partial(Case, timed=READS[name], ranks=True)
        yield rank(f"{name}, of a rank")
        yield rank(f"{name}, of a rank, at the payload", silent_at=PAYLOAD_READ)
        yield rank(f"{name}, of a rank that waits", silent_at=[b"SSUBSCRIBE"], is_empty=True)
        yield rank(f"{name}, of a rank, behind another thread", stuck=READS[name])
    for kind, write in UNCONFIRMED.items():
        for name in (f"{kind}.close", "Run.close"):
            yield Case(f"{name}, with writes of a {kind}", CLOSES[name], earlier=write, stuck=write)
    for name, call in (READS | WRITES | {"EnvPool.call": OTHERS["EnvPool.call"]}).items():
        if (close := f"{name.partition('.')[0]}.close") in CLOSES and "batches" not in name:
            yield Case(f"{close}, behind {name}", CLOSES[close], stuck=call)
    for name in ("Queue.get", "Queue.put", "Queue.close", "Run.close"):
        yield Case(f"Run.close, behind {name}", CLOSES["Run.close"], stuck=ALL[name])


def play_all(pipe, port, run_name, part):
    logging.disable()
    faulthandler.dump_traceback_later(90)  # shortly before the test gives up
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    all_cases = list(cases())[part::PARTS]
    for number, case in enumerate(all_cases):
        case.prepare(port, f"{run_name}-{number}")
    threads = [start(case.play) for case in all_cases]
    for case, thread in zip(all_cases, threads, strict=True):
        case.await_end(thread)
    pipe.send([f"{case.name}: {case.problem}" for case in all_cases if case.problem])
    os._exit(0)  # Closing the runs would wait for the silent server once more.


def test_every_call_with_a_timeout_is_listed():
    assert {name for name in ALL if "," not in name} == timed_calls.public_calls()


@pytest.mark.parametrize("part", range(PARTS))
def test_every_timeout_holds_against_a_server_that_never_answers(
    start_redis, spawn, run_name, part
):
    problems = spawn(play_all, start_redis().port, run_name, part).receive(100)
    assert not problems, f"{len(problems)} calls:\n" + "\n".join(problems)


def wait_for_an_item(run, direct, is_done):
    """Yields the waiter's loop, and then ends it. So does `step_environments`."""
    queue = rt.Queue(run, "queue")
    yield lambda: queue.get(timeout=100)
    rt.Queue(direct, "queue").put("the end")


def step_environments(run, direct, is_done):
    pool = rt.EnvPool(run, 1)
    start(rt.serve_env, direct, Echo, [0])

    def loop():
        while not is_done.wait(0.05):
            pool.reset(timeout=100)
            assert len(pool.receive(timeout=100)) == 1
        pool.close()

    yield loop


def channels_lost_to_deafness(server, join, background, name, waiter, least):
    """Returns those that have not been subscribed to again after 30 s."""
    channels, is_done = set(), threading.Event()

    def note(command):
        if command[0] == b"SSUBSCRIBE":
            channels.update(command[1:])

    with Proxy(server.port) as proxy:
        proxy.rule = note
        run = join(proxy.url, name)
        script = waiter(run, join(run=name), is_done)
        waiting = background(next(script))
        eventually(lambda: any(least in channel for channel in set(channels)))
        proxy.deafen()
        before, channels = channels, set()
        with contextlib.suppress(AssertionError):
            eventually(lambda: before <= channels, 30)
        lost = before - channels
        is_done.set()
        next(script, None)
        waiting.result(40)
        run.close()
        return lost


@pytest.mark.slow
def test_deaf_subscriptions_are_made_again(server, join, background, run_name):
    check = partial(channels_lost_to_deafness, server, join, background)
    with ThreadPoolExecutor() as side_by_side:
        listener = side_by_side.submit(check, f"{run_name}-q", wait_for_an_item, b":data")
        pool = side_by_side.submit(check, f"{run_name}-e", step_environments, b":servers")
    assert {"listener": listener.result(), "pool": pool.result()} == {
        "listener": set(),
        "pool": set(),
    }
