"""Starts the client processes, replaces the killed ones, and notices those that hang."""

import faulthandler
import itertools
import logging
import multiprocessing
import os
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import rl_transport as rt
from scripts.chaos_run import sabotage
from scripts.chaos_run.client import Board, Client, patiently
from scripts.chaos_run.history import OTHER_HOST, Journal
from scripts.chaos_run.roles import ROLES, Role

HEARTBEAT_SECONDS = 2.0
HANG_SECONDS = 60.0
_PROCESSES = multiprocessing.get_context("forkserver")


class Clock:
    """Leaves out the time for which the whole machine stood still, since that is nobody's hang."""

    def __init__(self) -> None:
        self.now = 0.0
        self._last = time.monotonic()

    def tick(self) -> None:
        time.sleep(0.02)
        before, self._last = self._last, time.monotonic()
        self.now += min(self._last - before, 1.0)


class Setup(NamedTuple):
    url: str
    logs: Path
    seed: int
    without: str | None
    confirm_replicas: int


@dataclass
class Post:
    """A role's place, which one process after another fills."""

    slot: int
    role: Role
    index: int
    name: str = ""
    process: Any = None
    successes: int = 0
    active_at: float = 0.0
    has_worked: bool = False
    paused: bool = False

    def signal(self, number: int) -> None:
        if self.process.is_alive():
            os.kill(self.process.pid, number)


def _live(setup: Setup, board: Board, post: Post, life: int) -> None:
    faulthandler.register(signal.SIGUSR1)
    journal = Journal(setup.logs / f"{post.name}.jsonl")
    logging.getLogger().addHandler(journal)
    if post.role.is_remote:
        os.environ["RL_TRANSPORT_SHM_DIR"] = str(setup.logs / OTHER_HOST)
    if setup.without:
        sabotage.take_out(setup.without)
    client = Client(journal, board, post.slot, life, setup.seed)
    signal.signal(signal.SIGINT, client.interrupter.handle)
    sys.unraisablehook = client.interrupter.handle_unraisable
    # Some give up during an outage, and so have calls whose outcome they never learn.
    patience = client.random.choice([0.3, 60, 60])
    options: dict[str, Any] = {
        "heartbeat_timeout": HEARTBEAT_SECONDS,
        "reconnect_timeout": patience,
        "confirm_replicas": setup.confirm_replicas,
    }
    try:
        with patiently(partial(rt.connect, setup.url, post.role.run, **options)) as run:
            post.role.play(client, run, post.index)
    except Exception:
        journal.note("CRASH", traceback.format_exc())
        raise SystemExit(1) from None


class Crew:
    def __init__(self, setup: Setup, clock: Clock) -> None:
        _PROCESSES.set_forkserver_preload([__name__])
        places = [(role, index) for role in ROLES for index in range(role.processes)]
        self.posts = [Post(slot, *place) for slot, place in enumerate(places)]
        counters = (_PROCESSES.RawArray("q", len(places)) for _ in range(5))
        self.board = Board(_PROCESSES.RawValue("i"), *counters)
        self.hangs: list[str] = []
        self._setup = setup
        self._clock = clock
        self._lives = itertools.count(1)

    @property
    def items(self) -> int:
        return sum(self.board.items)

    def start(self, post: Post) -> None:
        life = next(self._lives)
        post.name = f"{post.role.name}-{post.index}.{life}"
        post.successes = self.board.successes[post.slot]
        self.board.holding[post.slot] = False
        post.active_at, post.has_worked = self._clock.now, False
        told = Post(post.slot, post.role, post.index, post.name)
        post.process = _PROCESSES.Process(target=_live, args=(self._setup, self.board, told, life))
        post.process.start()

    def kill(self, post: Post) -> None:
        if post.process is not None:
            post.signal(signal.SIGKILL)
            post.process.join()
            post.process = None

    def running(self) -> list[Post]:
        return [post for post in self.posts if post.process and post.process.is_alive()]

    def busy(self) -> list[Post]:
        """Only these are struck, so that a kill never hides a hang."""
        return [
            post
            for post in self.running()
            if post.has_worked and not post.paused and self._clock.now - post.active_at < 1
        ]

    def watch(self) -> None:
        for post in self.posts:
            if post.process and (code := post.process.exitcode):
                self.hangs.append(f"{post.name} has stopped working, with exit code {code}")
                post.process = None
        for post in self.running():
            if post.successes != (successes := self.board.successes[post.slot]):
                post.successes, post.active_at, post.has_worked = successes, self._clock.now, True
            elif self._clock.now - post.active_at > HANG_SECONDS:
                self.hangs.append(f"{post.name} has had no success for {HANG_SECONDS:.0f} s")
                post.signal(signal.SIGUSR1)
                time.sleep(0.5)  # it prints its threads' stacks
                self.kill(post)

    def wait_for(self, *, drainers: bool) -> None:
        """Until the writers have ended or, with `drainers`, everybody."""
        limit = self._clock.now + 3 * HANG_SECONDS
        while left := [post for post in self.running() if drainers or not post.role.drains]:
            self._clock.tick()
            self.watch()
            for post in left if self._clock.now > limit else ():
                self.hangs.append(f"{post.name} keeps working, and never comes to an end")
                self.kill(post)

    def close(self) -> None:
        for post in self.posts:
            self.kill(post)
