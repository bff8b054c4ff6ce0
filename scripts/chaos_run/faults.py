"""The faults, their seeded order, and their healing. Only those that have landed are counted."""

import contextlib
import os
import random
import signal
from collections import Counter
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import Any

import redis

from scripts.chaos_run import groups, launches
from scripts.chaos_run.crew import HEARTBEAT_SECONDS, Clock, Crew, Post
from scripts.chaos_run.deltas import MARK
from scripts.chaos_run.history import DAMAGE
from scripts.chaos_run.server import MAXMEMORY, Node, Server
from tests.proxy import AFTER, BEFORE, LATE
from tests.support import cut_off

Fault = Generator[float, None, Any]
"""Yields the seconds for which it lasts until its next step. Returns False if it has missed."""

_BALLAST = "ballast{chaos}"  # on the shard of the run's records
_LEAST_UPTIME = 4.0
_OF_THE_SERVER = ("Redis killed", "master killed and replaced", "planned failover", "Redis filled")
_TARGETS: tuple[Callable[[list[bytes]], bool], ...] = (
    lambda command: True,
    lambda command: command[0] in (b"SET", b"MGET"),
    lambda command: command[0] == b"EVALSHA",
    # Heartbeats are most of the traffic. These are scripts that must not run twice.
    lambda command: command[0] == b"EVALSHA" and command[7] != b"",
    lambda command: command[0] == b"EVALSHA" and command[7] != b"" and len(command) > 20,
)


class Faults:
    """The seed fixes the order of the kinds. Whom they meet also depends on timing."""

    def __init__(
        self, seed: int, pace: float, clock: Clock, crew: Crew, server: Server, tmpfs: Path | None
    ) -> None:
        self._order, self._random = random.Random(seed), random.Random(f"{seed} targets")
        self._clock, self._crew, self._server, self._pace = clock, crew, server, pace
        self._tmpfs = tmpfs
        self._kinds: dict[str, tuple[Callable[[], Fault], int]] = {
            "client killed": (lambda: self._kill(self._victim()), 6),
            "client paused": (lambda: self._pause(self._victim()), 2),
            "client taken for dead": (lambda: self._cut_off(self._victim()), 2),
            "launch's owner killed": (partial(self._strike_owner, self._kill), 1),
            "launch's owner paused": (partial(self._strike_owner, self._pause), 1),
            "launch's owner taken for dead": (partial(self._strike_owner, self._cut_off), 2),
            "client interrupted": (self._interrupt, 8),
            "write after a lost lease": (self._write_late, 3),
            "cut before a command": (partial(self._cut, BEFORE), 4),
            "cut after a command": (partial(self._cut, AFTER), 6),
            "command delivered late": (self._delay, 2),
            "Redis killed": (self._restart, 1),
            "master killed and replaced": (self._replace_master, int(server.is_cluster)),
            "planned failover": (self._hand_over, int(server.is_cluster)),
            "scripts flushed": (self._flush_scripts, 2),
            "Redis filled": (self._fill_redis, 1),
            "shared memory filled": (self._fill_shm, 2 if tmpfs else 0),
            DAMAGE: (self._damage, 1),
        }
        self.landed = Counter({kind: 0 for kind, (_, share) in self._kinds.items() if share})
        self.pauses: list[str] = []
        self._deck: list[str] = []
        self._lasting: list[tuple[float, str, Fault]] = []
        self._cuts: list[tuple[str, Callable[[list[bytes]], bool]]] = []
        self._damaged_marks: list[bytes] = []
        self._next_at = 0.0
        self._whole_since = 0.0
        for proxy in server.proxies:
            proxy.rule = self._rule
            proxy.rewrite = partial(self._rewrite, proxy.rewrite)

    @property
    def healed(self) -> bool:
        return not self._lasting

    def strike(self) -> None:
        if self._clock.now < self._next_at or not self._crew.busy():
            return
        if not self._deck:
            self._deck = [kind for kind, (_, n) in self._kinds.items() for _ in range(n)]
            self._order.shuffle(self._deck)
        kind = self._deck.pop()
        self._next_at = self._clock.now + self._order.uniform(0, 2 * self._pace)
        overlaps = any(kind == other for _, other, _ in self._lasting)
        if kind in _OF_THE_SERVER:  # Two at once could lose data whatever the library does.
            overlaps = any(other in _OF_THE_SERVER for _, other, _ in self._lasting)
            overlaps = overlaps or self._clock.now < self._whole_since + _LEAST_UPTIME
            overlaps = overlaps or not self._server.answers()
        if not overlaps or kind.startswith(("client", "cut")):
            self._step(kind, self._kinds[kind][0]())

    def go_on(self) -> None:
        for lasting in [each for each in self._lasting if each[0] <= self._clock.now]:
            self._lasting.remove(lasting)
            self._step(*lasting[1:])

    def _step(self, kind: str, fault: Fault) -> None:
        try:
            self._lasting.append((self._clock.now + next(fault), kind, fault))
        except StopIteration as end:
            self.landed[kind] += end.value is not False
            if kind in _OF_THE_SERVER:
                self._whole_since = self._clock.now

    def _victim(self) -> Post:
        """Often one that holds a lease, since that is when there is most to go wrong."""
        posts = self._crew.busy()
        holding = self._crew.board.holding
        weights = [8 if post.role.takes_leases and holding[post.slot] else 1 for post in posts]
        return self._random.choices(posts, weights)[0]

    def _server_back(self) -> Fault:
        while not self._server.answers():
            yield 0.05

    def _strike_owner(self, strike: Callable[[Post], Fault]) -> Fault:
        for _ in range(30):
            for post in self._crew.busy():
                if post.role.play is launches.trainer and self._crew.board.holding[post.slot]:
                    return (yield from strike(post))
            yield 0.1
        return False

    def _kill(self, post: Post) -> Fault:
        self._crew.kill(post)
        yield self._random.choice([0, 0, 0.5, 1.5 * HEARTBEAT_SECONDS])
        self._crew.start(post)

    def _cut_off(self, post: Post) -> Fault:
        return self._pause(post, as_if_cut_off=True)

    def _pause(self, post: Post, as_if_cut_off: bool = False) -> Fault:
        post.paused = True
        self.pauses.append(post.name)
        post.signal(signal.SIGSTOP)
        if as_if_cut_off:  # otherwise the others see that it runs, and it only loses its leases
            with contextlib.suppress(redis.RedisError, ProcessLookupError):
                cut_off(self._server.master().url, post.process.pid)
        yield HEARTBEAT_SECONDS * self._random.uniform(1.2, 2)
        post.signal(signal.SIGCONT)
        post.paused = False

    def _interrupt(self) -> Fault:
        """A client ignores a SIGINT in its own code, so they are sent until one meets a call."""
        post, interrupts = self._victim(), self._crew.board.interrupts
        process, before = post.process, interrupts[post.slot]
        for _ in range(100):
            if post.process is not process:  # Its successor may have no handler yet.
                break
            post.signal(signal.SIGINT)
            yield 0
            if interrupts[post.slot] != before:
                return True
        return False

    def _write_late(self) -> Fault:
        """A rollout worker does this itself, with its next batch."""
        workers = [post for post in self._crew.posts if post.role.play is groups.rollout]
        slot, late = self._random.choice(workers).slot, self._crew.board.late
        late[slot] = True
        for _ in range(50):
            yield 0.1
            if not late[slot]:
                return True
        late[slot] = False
        return False

    def _rule(self, command: list[bytes]) -> str | None:
        for cut in list(self._cuts):
            if cut[1](command):
                with contextlib.suppress(ValueError):  # withdrawn just now
                    self._cuts.remove(cut)
                    return cut[0]
        return None

    def _cut(self, where: str, targets: slice = slice(None)) -> Fault:
        cut = (where, partial(self._random.choice(_TARGETS[targets])))  # equal to no other cut
        self._cuts.append(cut)
        yield 1.0
        try:
            self._cuts.remove(cut)
        except ValueError:
            return True
        return False

    def _delay(self) -> Fault:
        landed = yield from self._cut(LATE, slice(2, None))
        yield from self._server_back()
        for proxy in self._server.proxies:
            with contextlib.suppress(OSError):  # its node has just been killed
                proxy.deliver_late()
        return landed

    def _rewrite(self, rewrite: Callable[[bytes], bytes], reply: bytes) -> bytes:
        if self._damaged_marks and MARK in reply:
            with contextlib.suppress(IndexError):  # another reply has just been damaged
                reply = reply.replace(MARK, self._damaged_marks.pop(), 1)
        return rewrite(reply)

    def _damage(self) -> Fault:
        """Flips one bit of the next whole piece that a reader downloads."""
        self._damaged_marks.append(MARK.capitalize())
        yield 3.0
        try:
            self._damaged_marks.pop()
        except IndexError:
            return True
        return False

    def _restart(self) -> Fault:
        node = self._server.master(self._server.some_shard(self._random))
        node.kill()
        yield self._random.choice([0, 0, 0.5, 1.25 * HEARTBEAT_SECONDS])
        node.start()
        yield from self._server_back()

    def _master_and_replica(self) -> tuple[Node, Node]:
        shard = self._server.some_shard(self._random)
        master = self._server.master(shard)
        return master, shard[1 - shard.index(master)]

    def _replace_master(self) -> Fault:
        master, replica = self._master_and_replica()
        master.kill()
        for _ in range(100):
            with contextlib.suppress(redis.ResponseError):  # it has just become the master
                replica.cluster("FAILOVER", "FORCE")
            yield 0.3
            if has_landed := replica.is_master:
                break
        master.start()
        yield from self._server_back()
        return has_landed

    def _hand_over(self) -> Fault:
        _, replica = self._master_and_replica()
        try:
            replica.cluster("FAILOVER")
        except redis.ResponseError:  # the cluster is in a failover of its own
            return False
        for _ in range(60):  # Redis gives it up after five seconds
            yield 0.1
            if has_landed := replica.is_master:
                break
        yield from self._server_back()
        return has_landed

    def _flush_scripts(self) -> Fault:
        yield 0
        try:
            self._server.master().client.script_flush()
        except redis.RedisError:
            return False

    def _fill_redis(self) -> Fault:
        try:
            self._server.master().client.setrange(_BALLAST, MAXMEMORY, b"x")
        except redis.ResponseError:  # the cluster is in a failover of its own
            return False
        yield self._random.uniform(0.2, 1.0)
        while True:
            yield from self._server_back()
            with contextlib.suppress(redis.ResponseError):
                self._server.master().client.delete(_BALLAST)
                return True
            yield 0.05

    def _fill_shm(self) -> Fault:
        assert self._tmpfs is not None
        path = self._tmpfs / _BALLAST
        with path.open("wb") as file:
            for _ in range(self._random.randint(3, 15)):  # takes what clients free meanwhile too
                room = os.statvfs(self._tmpfs)
                size = os.fstat(file.fileno()).st_size
                with contextlib.suppress(OSError):
                    os.posix_fallocate(file.fileno(), size, room.f_bavail * room.f_frsize)
                yield 0.1
        path.unlink()
