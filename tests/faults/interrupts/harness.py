"""Runs a workload in a child process, sends that real signals, and looks for what is left over."""

import contextlib
import faulthandler
import gc
import itertools
import os
import random
import re
import resource
import signal
import statistics
import sys
import threading
import time
import traceback
from collections import Counter

import rl_transport as rt
from rl_transport._payload.segment import Segment
from tests.payload.tools import files, segments
from tests.signals import Interrupted, Interrupter, at_each_point

PATIENCE = 10.0
"""How long the library may take over a call that has no reason to wait, or over cleaning up."""

_HOLDS_SOMETHING = re.compile(
    r":chunk:|:holds:|:(payloads|areas|garbage|doomed|leases|marks|pins|limbo|reads|reserved)$"
    r"|:draft:|:(uploads|upload_uses|open_drafts)$"
)


def until_sound(check):
    """Repeat `check` until its assertions hold, since the library may clean up on a thread."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return check()
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        gc.collect()  # A batch or handle in a reference cycle is not dropped until now.
        time.sleep(0.05)


class Caller(Interrupter):
    """Asks the test for one signal at a time, until enough have interrupted a call."""

    def __init__(self, pipe, errors):
        super().__init__(errors)
        self.wanted = 0
        self.longest_delay = 0.0
        self._pipe = pipe
        self._asked = 0

    def call(self, function, /, *arguments, **keywords):
        if self._asked == self.signals and self.raised < self.wanted:
            self._asked += 1
            self._pipe.send(("signal", random.uniform(0, self.longest_delay)))
        return super().call(function, *arguments, **keywords)

    def insist(self, function, /, *arguments, **keywords):
        """Make the same call again after each interrupt."""
        while True:
            with contextlib.suppress(Interrupted):
                return self.call(function, *arguments, **keywords)


class PointCaller(Caller):
    """Interrupts every other call by itself, at any point alike.

    A signal mostly falls where time is spent, so it seldom finds a gap of a few instructions.
    """

    def __init__(self, pipe, errors):
        super().__init__(pipe, errors)
        self._points = {}
        """By function, how many its last whole call had."""

    def call(self, function, /, *arguments, **keywords):
        name = getattr(getattr(function, "func", function), "__qualname__", "")
        strikes = self.raised < self.wanted and random.random() < 0.5
        chosen, points = random.randint(0, self._points.get(name, 50)), itertools.count()

        def on_point():
            if next(points) == chosen and strikes:
                self.handle(None, None)

        with at_each_point(on_point):
            result = Interrupter.call(self, function, *arguments, **keywords)
        self._points[name] = next(points)
        return result


class Workload:
    """One way of using one object. A child runs one of these for each carrier, by turns."""

    vias = ("inline", "redis", "shm")
    share = 1.0
    """Scales the number of interrupts, for workloads whose calls take long."""

    def __init__(self, caller, run, url, via):
        self.caller, self.call, self.insist = caller, caller.call, caller.insist
        self.run, self.url, self.via = run, url, via
        self.open()

    def open(self):
        """Open the handles, under the carrier's name."""
        raise NotImplementedError

    def steps(self):
        """The methods of one round. Each may end with `Interrupted`."""
        raise NotImplementedError

    def heal(self):
        """Drain the object and assert what must hold. It is called again if an assertion fails."""
        raise NotImplementedError


def _play_round(workload):
    started = time.monotonic()
    for step in workload.steps():
        with contextlib.suppress(Interrupted):
            step()
    return time.monotonic() - started


def _alive(run):
    status = run.status()
    seats = Counter(
        (entry["kind"], entry["name"])
        for entry in status["objects"]
        for handle in entry["handles"]
        if handle["state"] == "alive"
    )
    return {"members": sum(each["state"] == "alive" for each in status["members"]), "seats": seats}


def _assert_no_threads():
    others = [thread.name for thread in threading.enumerate()[1:]]
    assert not others, f"threads have outlived their run: {others}"


def _work(pipe, caller, kind, url, name, interrupts):
    run = rt.connect(url, name)
    workloads = [kind(caller, run, url, via) for via in kind.vias]
    # Delays of up to a whole round let a signal fall on any part of one.
    rehearsals = workloads * max(1, round(3 * kind.share))
    caller.longest_delay = statistics.median(map(_play_round, rehearsals))
    before = _alive(run)
    caller.wanted = interrupts
    while caller.raised < interrupts:
        _play_round(random.choice(workloads))
        pipe.send(("progress", None))
    for workload in workloads:
        _play_round(workload)  # No more signals come, and every call must work.
        pipe.send(("progress", None))
        until_sound(workload.heal)
        pipe.send(("progress", None))

    def assert_same_seats():
        after = _alive(run)
        assert after == before, f"{after} are alive after the interrupts, and {before} were before"

    until_sound(assert_same_seats)
    gc.collect()
    # Closing would give back whatever was stranded, so the test looks while all is still open.
    pipe.send(("drained", None))
    pipe.recv()
    run.close()
    until_sound(_assert_no_threads)


def _child(pipe, kind, url, name, number, errors, interrupts):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, chain=False)
    caller = (Caller if number else PointCaller)(pipe, errors)
    if number:
        signal.signal(number, caller.handle)
    sys.unraisablehook = caller.handle_unraisable
    try:
        _work(pipe, caller, kind, url, name, interrupts)
    except BaseException:
        pipe.send(("failed", f"after {caller.raised} interrupts:\n{traceback.format_exc()}"))
    else:
        counts = ("signals", "raised", "in_library", "in_finalizers")
        pipe.send(("closed", Counter({count: getattr(caller, count) for count in counts})))


def _hear(child):
    if not child.pipe.poll(3 * PATIENCE):
        os.kill(child.pid, signal.SIGUSR1)
        child.process.join(0.5)  # This gives it time to print its stacks.
        raise AssertionError("the child hangs; the stacks of its threads are on stderr")
    try:
        word, detail = child.pipe.recv()
    except (EOFError, ConnectionError):
        raise AssertionError(f"the child has crashed, with exit code {child.join()}") from None
    if word == "failed":
        raise AssertionError(detail)
    return word, detail


def _busy_slots(shm):
    for path in segments(shm):
        with contextlib.suppress(FileNotFoundError):
            segment = Segment.open(str(path))
            for slot in range(segment.slots):
                if not segment.holds(slot, 0, 0):
                    yield f"used slot {slot} of {path.name}"
                if segment.is_pinned(slot):
                    yield f"pinned slot {slot} of {path.name}"


def interrupt(spawn, server, shm, name, kind, interrupts, number, errors):
    """Have that many signals raise `errors` in a workload. Returns how many landed where.

    Without a signal's `number`, a `PointCaller` raises them.
    """

    def keys():
        return [key.decode() for key in server.client.keys(f"rlt:*{name}[:}}]*")]

    def assert_nothing_held():
        left = [*filter(_HOLDS_SOMETHING.search, keys()), *_busy_slots(shm)]
        assert not left, f"{len(left)} things are left over, such as {left[:5]}"

    interrupts = round(interrupts * kind.share)
    child = spawn(_child, kind, server.url, name, number, errors, interrupts)
    try:
        while (message := _hear(child))[0] != "drained":
            if message[0] == "progress":
                continue
            time.sleep(message[1])
            with contextlib.suppress(ProcessLookupError):  # its last message will say why
                os.kill(child.pid, number)
        until_sound(assert_nothing_held)
        child.send("close")
        _, counts = _hear(child)
    finally:
        child.kill()
    with rt.connect(server.url, name) as run:
        assert (alive := _alive(run)) == {"members": 1, "seats": {}}, f"still alive: {alive}"
        run.delete()
    assert keys() + files(shm) == []
    assert counts["in_library"] > interrupts / 2, f"too few landed in the library: {counts}"
    return counts
