"""One member's share of the work on payloads."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Any, cast

from rl_transport._base.errors import Closed, Fenced, TransportError
from rl_transport._base.operations import on_failure, operation
from rl_transport._payload import chunks, scripts
from rl_transport._payload.arena import Arena
from rl_transport._payload.cuda.arena import GpuArena
from rl_transport._payload.cuda.mappings import GpuMappings
from rl_transport._payload.cuda.reach import NOT_STARTED, Reach
from rl_transport._payload.record import Location, parse_location
from rl_transport._payload.shm import Mappings, finds_token, leave_token
from rl_transport._run.member import UNKNOWN, Member, member_of
from rl_transport._run.membership import Membership
from rl_transport._run.scripts import KINDS, PAGE, READERS, fields_of, pages, scan
from rl_transport._server import bulk, names
from rl_transport._server.replies import Reply
from rl_transport._values.codec import Frame, buffers, gpu


class Payloads:
    """Owns a member's slots and mappings. It also moves payloads into Redis when the server asks,
    and deletes what freed payloads and dead members have left behind."""

    def __init__(self, membership: Membership, member: Member, max_gpu_bytes: int) -> None:
        self._membership = membership
        self._max_gpu_bytes = max_gpu_bytes
        self.member = member
        self.arena = Arena(member)
        self.mappings = Mappings(member)
        self.gpu_mappings = GpuMappings(member, self.mappings)
        self._gpus: dict[str, tuple[GpuArena, Reach]] = {}
        self.started_readers = Reach(member, membership.listener, "")
        self._declined: set[str] = set()
        """The questions to answer again once this process has started CUDA."""
        self._has_made_chunks = False
        self.last_reclaimed = b"-"
        """The server forgets its list of freed payloads up to this one, once it is told."""

    @staticmethod
    def of(member: Member) -> "Payloads":
        return cast(Payloads, member.payloads)

    def on_gpu(self, uuid: str) -> tuple[GpuArena, Reach]:
        if uuid not in self._gpus:
            arena = GpuArena(self.member, uuid, gpu.visible()[uuid], self._max_gpu_bytes)
            reach = Reach(self.member, self._membership.listener, uuid)
            self._gpus.setdefault(uuid, (arena, reach))
        return self._gpus[uuid]

    @property
    def _arenas(self) -> list[Arena]:
        return [self.arena, *(arena for arena, _ in list(self._gpus.values()))]

    @property
    def holds_slots(self) -> bool:
        return any(arena.held for arena in self._arenas)

    def _give_back(self, identifiers: Sequence[str]) -> None:
        for arena in self._arenas:
            for identifier in identifiers:
                arena.give_back(identifier)

    def show_as_reader(self) -> None:
        leave_token(self.member)

    def chunk_location(self, size: int, identifier: str | None = None) -> Location:
        serial, self._has_made_chunks = next(self.member.serials), True
        owner = self.member.id
        return Location("redis", identifier or f"{owner}-{serial}", size, owner, serial, 0)

    def take_back(self, freed: list[bytes]) -> None:
        """Reuse the slots of payloads that the server lists as freed. A repeat does no harm."""
        self._give_back(list(map(bytes.decode, freed)))
        self.last_reclaimed = freed[-1]

    def reclaim(self) -> None:
        ask = functools.partial(self.member.call, scripts.RECLAIM)
        while freed := ask(reclaimed=self.last_reclaimed).freed:
            self.take_back(freed)
            if len(freed) < PAGE:
                return

    def unstage(self, locations: Iterable[Location]) -> None:
        """Drop payloads that were staged but will never be committed."""
        in_redis = []
        for location in locations:
            if location.carrier == "redis":
                in_redis.append(location)
            else:
                self._give_back([location.id])
        try:
            chunks.delete(self.member, in_redis)
        except (TransportError, Closed):
            self._membership.upkeep.defer(lambda: chunks.delete(self.member, in_redis))

    def unstage_orphans(self, locations: Iterable[Location]) -> None:
        """`unstage` for a member that the server has forgotten, whose commit may have run."""
        with contextlib.suppress(TransportError, Closed):
            orphans = self._orphans(map(str, locations))
            self.unstage(parse_location(orphan.decode()) for orphan in orphans)

    def readers(self, scope: str) -> tuple[bytes, set[str]]:
        """The version of an object's list of readers, and their members."""
        reply = self.member.call(READERS, scope=scope, reads=None)
        return reply.version, {member_of(seat.decode()) for seat in reply.seats}

    def move_out(self, scope: str | None) -> None:
        """Move into Redis the payloads that readers might not reach after their writer has closed.

        Those are all on a GPU and, if the object has a reader elsewhere, all in shared memory.
        """
        held = {each.scope for arena in self._arenas for each in list(arena.held.values())}
        for each in held if scope is None else held & {scope}:
            with self.member.server.briefly():
                self.reclaim()
                _, readers = self.readers(each)
            are_local = all(finds_token(self.member, reader) for reader in readers)
            self._move_all(self._arenas[1:] if are_local else self._arenas, each)

    def holds_gpu_payloads(self, scope: str) -> bool:
        return any(
            each.scope == scope for arena in self._arenas[1:] for each in list(arena.held.values())
        )

    def _move_all(self, arenas: list[Arena], scope: str | None) -> None:
        for arena in arenas:
            for held in list(arena.held.values()):
                if scope in (None, held.scope):
                    with self.member.server.briefly():
                        self._move(held.location, arena.frame(held), held.scope)

    def move_if_reached(self, location: Location, scope: str) -> bool:
        """Move a payload into Redis. False if its bytes are out of this member's reach."""
        if (frame := self._frame_at(location)) is not None:
            self._move(location, frame, scope, is_asked=True)
        return frame is not None

    def _frame_at(self, location: Location) -> Frame | None:
        for arena in self._arenas:
            if held := arena.held.get(location.id):
                return arena.frame(held)
        data = self.mappings.read(location, copy=False) if location.carrier == "shm" else None
        return None if data is None else Frame.of(data)

    @operation
    def _move(self, old: Location, frame: Frame | None, scope: str, is_asked: bool = False) -> None:
        """If `old` is freed and its slot reused meanwhile, the ledger refuses the copy."""
        kind = KINDS.get(scope.partition(":")[0])
        if frame is not None and kind is not None and kind.before_move is not None:
            kind.before_move(self.member, scope, old, frame, is_asked)
        copies = [] if frame is None else [(self.chunk_location(old.size, old.id), frame)]

        is_sent = False

        def drop_copy(reply: Reply | None) -> None:
            if reply is UNKNOWN:
                self.unstage_orphans(location for location, _ in copies)
            elif reply is None or reply.status != b"moved":
                self.unstage(location for location, _ in copies)

        on_failure(self._move, lambda: None if is_sent else drop_copy(None), self.member.upkeep)
        chunks.write(self.member, copies)
        named: dict[str, Any] = {"old": str(old), "new": str(copies[0][0]) if copies else None}
        is_sent = True
        drop_copy(self.member.call(scripts.RELOCATE, scope=scope, undo=drop_copy, **named))

    def do_upkeep(self, news: bool) -> None:
        if news:
            self._do_pending_work(thorough=True, files=True)
        if self._declined and gpu.started_cuda():
            for question in list(self._declined):
                self._answer(question, "")
                self._declined.remove(question)
        if self.holds_slots:
            with self.member.server.briefly():
                self.reclaim()
        for arena in self._arenas:
            arena.trim()
        self.mappings.trim()
        self.gpu_mappings.trim()
        buffers.trim()

    def delete_garbage(self, files: bool) -> None:
        try:
            self._do_pending_work(thorough=False, files=files)
        except (TransportError, Fenced, Closed):
            self._membership.note_news()

    def _do_pending_work(self, *, thorough: bool, files: bool) -> None:
        """Only the upkeep thread is `thorough`: moves and sweeps would hold up a caller."""
        deleted: Sequence[bytes] = ()
        swept = None
        while True:
            with self.member.server.briefly():
                reply = self.member.call(scripts.UPKEEP, deleted, may_sweep=thorough, swept=swept)
            garbage, sweep = reply.garbage, reply.sweep
            files |= reply.has_files
            chunks.delete(self.member, [parse_location(entry.decode()) for entry in garbage])
            deleted, swept = garbage, sweep or None
            moves = reply.moves if thorough else ()
            for question, file in fields_of(reply.questions if thorough else []).items():
                self._answer(question, file)
            for move in moves:
                place, scope = move.decode().split()
                location = parse_location(place)
                self._move(location, self._frame_at(location), scope, is_asked=True)
            if sweep:
                self._sweep_chunks()
            if not (reply.has_more or garbage or moves or sweep):
                break
        if files:
            self._sweep_files()

    def _answer(self, question: str, file: str) -> None:
        """Tell a writer whether its GPU memory opens here or, with no file, if CUDA has started."""
        known, refusal = True, ""
        try:
            if file:
                self.gpu_mappings.open(names.escape(file))
            elif not gpu.started_cuda():
                refusal = NOT_STARTED
                self._declined.add(question)
        except FileNotFoundError:  # freed since; the writer will ask about another
            known = False
        except OSError as error:
            refusal = str(error)
        self.member.call(scripts.ANSWER_REACH, question=question, known=known, refusal=refusal)

    def _orphans(self, candidates: Iterable[Any]) -> list[bytes]:
        ask = functools.partial(self.member.call, scripts.ORPHANS, epoch=self.member.epoch)
        with self.member.server.briefly():
            return [orphan for page in pages(list(candidates)) for orphan in ask(page).orphans]

    def _sweep_chunks(self, prefix: bytes = b"") -> None:
        member = self.member
        for keys in member.server.scan(member.keys.chunk_prefix + prefix + b"*"):
            orphans = set(self._orphans({chunks.location_of(member, key) for key in keys}))
            unused = [key for key in keys if chunks.location_of(member, key) in orphans]
            bulk.delete(member.server, unused)

    def _sweep_files(self, prefix: str = "") -> None:
        epoch = self.member.epoch
        prefixes = prefix, names.host_prefix(self.member.id)
        if files := [name for name in names.run_files(epoch) if name.startswith(prefixes)]:
            names.remove_files(epoch, [name.decode() for name in self._orphans(files)])
            self.mappings.trim()

    def forget_object(self, scope: str) -> None:
        epoch, prefix = self.member.epoch, names.host_prefix(self.member.id, scope)
        files = [name for name in names.run_files(epoch) if name.startswith(prefix)]
        names.remove_files(epoch, files)

    def rescue_stranded(self, scope: str) -> None:
        """Move into Redis the object's payloads that ended members have left on this host."""
        for page in scan(self.member.call, scripts.STRANDED, scope=scope):
            for place in page.locations:
                location = parse_location(place.decode())
                if (frame := self._frame_at(location)) is not None:
                    self._move(location, frame, scope)

    def retire(self) -> None:
        self.gpu_mappings.clear()
        self.mappings.clear()
        with contextlib.suppress(TransportError, Fenced, Closed):
            # If this member was wrongly taken for dead, its successor saves its GPU payloads.
            successor = self._membership.current
            if successor is not None and successor is not self.member:
                Payloads.of(successor)._move_all(self._arenas[1:], None)
        for arena in self._arenas:
            arena.retire()
        for _, reach in self._gpus.values():
            reach.close()
        self.started_readers.close()
        names.remove_files(self.member.epoch, [f"{self.member.id}-token"])
        with contextlib.suppress(TransportError, Closed):
            self._sweep_files(self.member.id)
            # A chunk from a broken connection may have arrived after its payload was freed, and
            # nobody else would sweep it up.
            may_have_strays = self._has_made_chunks and self.member.server.has_lost_connections
            if self._membership.lost or may_have_strays:
                self._sweep_chunks(b"redis:%b" % self.member.id.encode())
        self.arena, self._gpus = Arena(self.member), {}
