"""One member's share of the work on payloads: its slots and mappings, moving, and sweeping."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any, cast

from rl_transport._codec import Frame, buffers
from rl_transport._errors import TransportError
from rl_transport._payload import chunks, scripts
from rl_transport._payload.arena import Arena
from rl_transport._payload.record import Location, parse_location
from rl_transport._payload.shm import Mappings
from rl_transport._run.link import Link
from rl_transport._run.member import Fenced, Member
from rl_transport._server import bulk, names


class Payloads:
    def __init__(self, link: Link, member: Member) -> None:
        self._link = link
        self.member = member
        self.arena = Arena(member)
        self.mappings = Mappings(member)
        self._listening = False

    @staticmethod
    def of(member: Member) -> "Payloads":
        return cast(Payloads, member.service)

    def listen(self) -> None:
        """Hear at once, not with the next heartbeat, when another member needs this one."""
        if not self._listening:
            self._listening = True
            channel = b"%bmember:%b" % (self.member.keys.prefix, self.member.id.encode())
            self._link.listener.add([channel], self._link.nudge)

    def chunk_location(self, size: int, identifier: str | None = None) -> Location:
        serial = next(self.member.serials)
        owner = self.member.id
        return Location("redis", identifier or f"{owner}-{serial}", size, owner, serial, 0)

    def reclaim(self, deadline: float = math.inf) -> None:
        """Take back the slots of payloads that have been freed."""

        def give_back(reply: list[bytes] | None) -> None:
            for identifier in reply or ():
                self.arena.give_back(identifier.decode())

        give_back(self.member.call(scripts.RECLAIM, deadline=deadline, undo=give_back))

    def unstage(self, locations: Iterable[Location]) -> None:
        """Drop payloads that were staged but will never be committed."""
        in_redis = []
        for location in locations:
            if location.carrier == "redis":
                in_redis.append(location)
            else:
                self.arena.give_back(location.id)
        try:
            chunks.delete(self.member, in_redis)
        except (TransportError, ValueError):
            self._link.later(lambda: chunks.delete(self.member, in_redis))

    def move_out(self, scope: str, deadline: float) -> None:
        """Move this member's payloads of one object into Redis."""
        self.reclaim(deadline)
        for held in list(self.arena.held.values()):
            if held.scope == scope:
                self._move(held.location, scope, deadline)

    def _frame_at(self, location: Location) -> Frame | None:
        if held := self.arena.held.get(location.id):  # readable even if the file has been deleted
            return Frame.of(held.area.segment.data(location.slot, location.size))
        data = self.mappings.read(location, copy=False)
        return None if data is None else Frame.of(data)

    def _move(self, old: Location, scope: str, deadline: float = math.inf) -> None:
        frame = self._frame_at(old)
        copies = [] if frame is None else [(self.chunk_location(old.size, old.id), frame)]

        def undo(reply: list[bytes] | None) -> None:
            if reply != [b"moved"]:
                self.unstage(location for location, _ in copies)

        try:
            chunks.write(self.member, copies, deadline)
        except BaseException:
            undo(None)
            raise
        new = str(copies[0][0]) if copies else None
        undo(
            self.member.call(
                scripts.RELOCATE, scope=scope, deadline=deadline, undo=undo, old=str(old), new=new
            )
        )

    def tend(self, news: bool) -> None:
        if news:
            self._do_chores(thorough=True, files=True)
        if self.arena.held:
            self.reclaim()
        self.arena.trim()
        self.mappings.trim()
        buffers.trim()

    def tidy(self, files: bool) -> None:
        try:
            self._do_chores(thorough=False, files=files)
        except (TransportError, Fenced, ValueError):
            self._link.nudge()

    def _do_chores(self, *, thorough: bool, files: bool) -> None:
        """Only the upkeep thread is `thorough`: moves and sweeps would hold up a caller."""
        deleted: Sequence[bytes] = ()
        swept = None
        while True:
            _, more, emptied, garbage, moves, sweep = self.member.call(
                scripts.CHORES,
                deleted,
                deadline=self.member.server.short_deadline(),
                may_sweep=thorough,
                swept=swept,
            )
            files |= bool(emptied)
            chunks.delete(self.member, [parse_location(entry.decode()) for entry in garbage])
            deleted, swept = garbage, sweep or None
            moves = moves if thorough else ()
            for move in moves:
                location, scope = move.decode().split()
                self._move(parse_location(location), scope)
            if sweep:
                self._sweep_chunks()
            if not (more or garbage or moves or sweep):
                break
        if files:
            self._sweep_files()

    def _orphans(self, candidates: Iterable[Any]) -> list[bytes]:
        deadline = self.member.server.short_deadline()
        reply = self.member.call(
            scripts.ORPHANS, list(candidates), deadline=deadline, epoch=self.member.epoch
        )
        return cast(list[bytes], reply[1])

    def _sweep_chunks(self) -> None:
        member = self.member
        for keys in member.server.scan(member.keys.chunk_prefix + b"*"):
            orphans = set(self._orphans({chunks.location_of(member, key) for key in keys}))
            bulk.delete(
                member.server, [k for k in keys if chunks.location_of(member, k) in orphans]
            )

    def _sweep_files(self, prefix: str = "") -> None:
        epoch = self.member.epoch
        if files := [name for name in names.run_files(epoch) if name.startswith(prefix)]:
            names.remove_files(epoch, [name.decode() for name in self._orphans(files)])
            self.mappings.trim()

    def retire(self) -> None:
        """Files stay only where they hold payloads that a reader on this host may still want."""
        self.mappings.clear()
        self.arena.trim(idle_seconds=0)
        names.remove_files(self.member.epoch, [f"{self.member.id}-token"])
        with contextlib.suppress(TransportError, ValueError):
            self._sweep_files(self.member.id)
        self.arena = Arena(self.member)
