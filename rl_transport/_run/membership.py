"""A process's membership in a run: joining, heartbeats, upkeep and leaving.

After a fork, or after it was wrongly taken for dead, the process joins again as a new member.
"""

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import secrets
import socket
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from rl_transport._base import fork, operations
from rl_transport._base.errors import (
    Closed,
    Fenced,
    Finished,
    TransportError,
    Unavailable,
)
from rl_transport._base.fork import reset_in_children
from rl_transport._base.interrupts import start_thread
from rl_transport._base.operations import limit_time, operation
from rl_transport._base.text import log, shown
from rl_transport._run import scripts
from rl_transport._run.conditions import headline
from rl_transport._run.launch import Standing
from rl_transport._run.member import Member, MemberPayloads
from rl_transport._run.presence import Presence
from rl_transport._run.rollbacks import Rollbacks
from rl_transport._run.upgrade import RUN_FORMAT, upgrade
from rl_transport._run.upkeep import Upkeep
from rl_transport._run.waiting import Cancelled, Mutex, Signal, crowd_factor
from rl_transport._server import bulk, names
from rl_transport._server.listener import Listener
from rl_transport._server.server import Server

_UPKEEP_SECONDS = 2.0
_FAILING_SECONDS = 5.0
_SUBSCRIBING_SECONDS = 1.0
_CROWD = 50
_MAX_TRACEBACK = 8000
_MOST_GONE = 100  # in one heartbeat, since ending a member takes many commands


class Dependent(Protocol):
    """What a membership needs of an `ObjectClient`, which it closes and gives a new seat."""

    def await_writes(self) -> None: ...
    def close(self, error: BaseException | None) -> None: ...
    def abandon(self) -> None: ...
    def follow_member(self) -> None: ...


def traceback_of(error: BaseException) -> str:
    """Its last line is the error's headline, since no reader could find that in the rest."""
    text = "".join(traceback.format_exception(error))
    if len(text) > _MAX_TRACEBACK:
        text = f"{text[: _MAX_TRACEBACK // 2]}\n[...]\n{text[-_MAX_TRACEBACK // 2 :]}"
    last = headline(error)
    return text if text.endswith(f"\n{last}\n") or text == f"{last}\n" else f"{text}\n{last}\n"


def is_failure(error: BaseException | None) -> bool:
    """Whether a block or a process that ends with this has failed."""
    if isinstance(error, SystemExit):
        return bool(error.code)
    return not (error is None or isinstance(error, Finished | GeneratorExit | Cancelled))


def ending(error: BaseException | None) -> dict[str, Any]:
    """How a member or a seat ends, as the arguments of the script that ends it."""
    if error is None or not is_failure(error):
        return {"state": "closed", "message": ""}
    return {"state": "failed", "message": traceback_of(error).encode(errors="backslashreplace")}


def limit_closing(error: BaseException | None, timeout: float | None = None) -> None:
    """Closing because of an error, such as Ctrl-C, waits only briefly for unconfirmed writes."""
    limit_time(_FAILING_SECONDS if is_failure(error) else timeout)


class Options(NamedTuple):
    """Those arguments of `connect` that a membership keeps."""

    heartbeat_timeout: float
    allow_pickle: bool
    role: str | None
    replacement_timeout: float


class Membership:
    """What one `connect` has made: a process's part in a run, and the threads that keep it up.

    It lasts across the members under which the process has been known. `current` is the latest.
    """

    def __init__(
        self,
        server: Server,
        name: str,
        options: Options,
        make_payloads: Callable[["Membership", Member], MemberPayloads],
        reconnect: Callable[[], object],
    ) -> None:
        self.server = server
        self.name = name
        self.keys = names.RunKeys(name)
        self.heartbeat_timeout, self.allow_pickle, self.role, self.replacement_timeout = options
        self.reconnect = reconnect
        """Joins the same run as a new member. It can be pickled."""
        self._make_payloads = make_payloads
        self.clients: weakref.WeakSet[Dependent] = weakref.WeakSet()
        self.closed = False
        self.rollbacks = Rollbacks(name)
        self.standing = Standing.from_environment()
        self._epoch = ""
        self.lost = False
        """Whether the run is no longer on the server, or has been taken over by a later launch."""
        self._start_process()
        reset_in_children(self)

    def _after_fork(self) -> None:
        self.rollbacks.reported = self.rollbacks.count  # the writes were its parent's
        self.standing = Standing(self.standing.token)
        self._start_process()

    def _start_process(self) -> None:
        """Set up the threads' shared state, and all else that a forked child must not inherit."""
        self.current: Member | None = None
        self.listener = Listener(self.server, self.keys.prefix)
        self.lock = Mutex()
        self.unreported: dict[Dependent, object] = {}
        """Writers that have lost writes and not yet said so. They stay alive until they have."""
        self._closing = Mutex()
        self._stopped = Signal()
        self._heard = Signal()
        self._presence: Presence | None = None
        self.upkeep = Upkeep(lambda: self.lost)
        self._news = False
        self._finalizer: multiprocessing.util.Finalize | None = None
        self._threads: dict[str, threading.Thread] = {}

    @property
    def process_name(self) -> str:
        """As writers.lua names a process."""
        process = f"process {os.getpid()} on {socket.gethostname()}"
        return f"{self.role}, {process}" if self.role else process

    def member(self) -> Member:
        return self.current or self._join(None)

    def recover(self, member: Member, fenced: Fenced) -> None:
        """Carry on under a new id. Raises if the caller cannot simply repeat its call."""
        with self.lock.take():
            if self.current is member or self.lost:
                self._join(member)
                log.warning(
                    "run %s: %s; rejoined as a new member, without its leases",
                    shown(self.name),
                    "the server has lost recent writes"
                    if self.rollbacks.count != member.rollbacks
                    else "the server has lost the opening of a handle"
                    if fenced.unopened
                    else "this process was out of reach past heartbeat_timeout and taken for dead",
                )
        if fenced.forgotten and self.rollbacks.count == member.rollbacks:
            raise Unavailable(
                f"the server no longer knows this member of run {shown(self.name)}, so it is "
                "unknown whether the call had run"
            )

    def audit(self) -> None:
        """Before closing: learn now, and not from a later heartbeat, of writes that were lost."""
        if (member := self.current) is not None and member.confirmed:
            # If the server is away, nobody can know.
            with contextlib.suppress(TransportError, Closed), self.server.briefly():
                try:
                    member.call(scripts.AUDIT, confirmed=member.confirmed)
                except Fenced as fenced:
                    self.recover(member, fenced)

    def _join(self, replaced: Member | None) -> Member:
        with self.lock.take():
            if self.closed:
                raise Closed("the run is closed")
            if self.current is not None and self.current is not replaced:
                return self.current
            member = Member(self.server, self.keys, self.upkeep)
            member.payloads = self._make_payloads(self, member)
            if not self.lost:
                self._start_threads()
                self._show_presence(member)
                self._call_join(member, replaced)
            self.current = None if self.lost else member
            if replaced is not None:
                self.upkeep.defer(replaced.payloads.retire)
                self.listener.remove([self._channel_of(replaced)], self.note_news)
            if self.lost:
                raise self.rollbacks.run_gone()
            self.upkeep.defer(self._reseat_handles)
            return member

    def _channel_of(self, member: Member) -> bytes:
        return b"%bmember:%b" % (self.keys.prefix, member.id.encode())

    def _show_presence(self, member: Member) -> None:
        """Let others tell that this process is running, even while it cannot send heartbeats."""
        earlier, self._presence = self._presence, Presence(member.id)
        if earlier is not None:
            earlier.close()
        seen = self._heard.rings
        self.listener.add([self._channel_of(member)], self.note_news)
        self._heard.wait(seen, self._patience(_SUBSCRIBING_SECONDS))

    @staticmethod
    def _patience(most: float) -> float:
        return max(0.1, min(most, operations.deadline() - time.monotonic()))

    def _call_join(self, member: Member, replaced: Member | None) -> None:
        # The server's uptime moves the run's clock, on which silence is measured. Only a first join
        # reports it: a process that rejoins may have been cut off, and others with it.
        uptime = 0 if self._epoch else int(self.server.topology.info.get("uptime_in_seconds", 0))
        join = functools.partial(
            member.call,
            scripts.JOIN,
            known_epoch=self._epoch,
            new_epoch=secrets.token_hex(8),
            format=RUN_FORMAT,
            replaces=replaced and replaced.id,
            joined=replaced.joined if replaced else 0,
            confirmed=replaced.confirmed if replaced else 0,
            timeout=round(self.heartbeat_timeout * 1e6),
            uptime=max(0, uptime - 1) * 10**6,
            host=socket.gethostname(),
            pid=os.getpid(),
            role=self.role and names.escape(self.role),
            replacement_timeout=round(self.replacement_timeout * 1e6),
            process_age=round((time.monotonic() - fork.born) * 1e6),
            watches=self._presence is not None and self._presence.is_held,
            token=self.standing.token,
            trains=self.standing.is_trainer,
        )
        while (reply := join()).status == b"format":
            upgrade(member, self.name, reply.format)
        self.lost = reply.status != b"ok"
        self.rollbacks.is_superseded = reply.status == b"superseded"
        if not self.lost:
            self._epoch = member.epoch = names.escape(reply.epoch.decode())
            self.rollbacks.count += reply.is_rolled_back
            self.rollbacks.server_id = self.server.id
            member.joined, member.rollbacks = reply.joined, self.rollbacks.count
        elif reply.status == b"lost" and replaced is not None and replaced.confirmed:
            self.rollbacks.note_run_gone(self.server.id)

    def _start_threads(self) -> None:
        for job, target in (("heartbeat", self._beat), ("upkeep", self._run_upkeep)):
            if job not in self._threads:
                self._threads[job] = start_thread(job, target)
        if self._finalizer is None:
            atexit.register(self._close_at_exit)
            self._add_finalizer()
            multiprocessing.util.register_after_fork(self, Membership._renew_finalizer)

    def _add_finalizer(self) -> None:
        """The children of multiprocessing end without running atexit."""
        self._finalizer = multiprocessing.util.Finalize(None, self._close_at_exit, exitpriority=10)

    def _renew_finalizer(self) -> None:
        """A fork server's child clears all finalizers after unpickling a run, so add ours again."""
        if self._finalizer is not None and not self.closed:
            self._add_finalizer()

    def _reseat_handles(self) -> None:
        for client in list(self.clients):
            client.follow_member()

    def _beat(self) -> None:
        timeout = round(self.heartbeat_timeout * 1e6)
        pause, heard = min(self.heartbeat_timeout / 10, 0.2), b""
        gone: list[bytes] = []
        while True:
            self._stopped.wait(0, 0 if gone else pause)
            if self.closed:
                return
            member, presence, found, gone = self.current, self._presence, gone, []
            if member is None or presence is None:
                continue
            # For how long this member vouches that the server was up, which moves the run's clock.
            credit = 0 if found else round((pause * 1.1 + 0.05) * 1e6)
            with contextlib.suppress(TransportError, Closed):  # the next beat tries again
                try:
                    reply = operation(member.call)(
                        scripts.BEAT,
                        found[:_MOST_GONE],
                        timeout=timeout,
                        credit=credit,
                        confirmed=member.confirmed,
                        watches=presence.is_held,
                    )
                except Fenced as fenced:
                    self.recover(member, fenced)
                    continue
                self.rollbacks.server_id = self.server.id
                # A process cannot see its own kernel lock, so it would find itself gone.
                others = set(reply.neighbours) - {member.id.encode()}
                gone = found[_MOST_GONE:] + presence.ended_among(others)
                # Beat sooner if another member is nearly overdue, and less often in a large run.
                self.server.crowd_factor = crowd_factor(reply.members)
                share = 10 if reply.members < _CROWD else 4
                pause = min(self.heartbeat_timeout / share, max(1, reply.members / _CROWD))
                # In a crowd somebody is always about to beat, and all hurrying would be a flood.
                if reply.members < _CROWD or reply.next_due <= 0:
                    pause = max(0.01, min(pause, reply.next_due / 2e6))
                if reply.news != heard:
                    heard = reply.news
                    self.note_news()

    def note_news(self) -> None:
        """A member has died or asked for help, so the upkeep thread has work to look for."""
        self._news = True
        self._heard.ring()
        self.upkeep.wakeup.wake()

    def _run_upkeep(self) -> None:
        while not self.closed:
            self.upkeep.wakeup.sleep(max(_UPKEEP_SECONDS, self.server.crowd_factor))
            self._do_deferred_work()
            self.server.close_spare_connections()
            if (member := self.current) is not None and not self.closed:
                news, self._news = self._news, False
                try:
                    operation(member.payloads.do_upkeep)(news)
                except (TransportError, Fenced, Closed):
                    self._news |= news
                except Exception:
                    log.exception("upkeep of run %s failed", shown(self.name))

    @operation
    def _do_deferred_work(self) -> None:
        with contextlib.suppress(Unavailable), self.server.briefly():
            self.upkeep.finish_urgent()
        self.upkeep.do_chores()

    def delete(self) -> None:
        with self.lock.take():
            member = self.member()
            for client in [*self.clients, *self.unreported]:
                client.abandon()
            self.unreported.clear()
            self.current, self._epoch = None, ""
            while member.call(scripts.FENCE_ALL).status == b"more":
                pass
            for prefix in (self.keys.prefix, self.keys.chunk_prefix):
                for keys in self.server.scan(prefix + b"*"):
                    bulk.delete(self.server, keys)
            member.payloads.retire()
            names.remove_files(member.epoch, names.run_files(member.epoch))

    def _close_at_exit(self) -> None:
        if self._threads:
            uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
            self.close_unasked(uncaught or sys.exc_info()[1])

    def close_unasked(self, error: BaseException | None) -> None:
        """Close where there is no caller to raise to."""
        try:
            with contextlib.suppress(Finished):  # writes that came after the end are no fault
                self.close(error)
        except TransportError as failure:
            log.error("closing run %s: %s", shown(self.name), failure)

    @operation
    def close(self, error: BaseException | None, timeout: float | None = None) -> None:
        """Close every handle, and leave even if one of them raises."""
        limit_closing(error, timeout)
        for client in list(self.clients):
            client.await_writes()
        with self._closing.take(), contextlib.ExitStack() as stack:
            stack.callback(self._leave, error)
            if error is None and not self.closed:
                stack.callback(self._report_rollback)
            for client in {*self.clients, *self.unreported}:
                stack.callback(client.close, error)

    def _report_rollback(self) -> None:
        """For the writes of handles that have been closed or dropped."""
        self.audit()
        if self.rollbacks.reported != self.rollbacks.count:
            raise self.rollbacks.report(self.lost)

    def _leave(self, error: BaseException | None) -> None:
        """Safe to repeat, so that a second `close` completes an interrupted one."""
        if not self.closed:
            self._do_deferred_work()
            if (member := self.current) is not None:
                with contextlib.suppress(TransportError, Fenced):
                    member.payloads.move_out(None)
        self.closed = True
        self._stopped.ring()
        self.upkeep.wakeup.wake()
        if (member := self.current) is not None:
            # If this fails, the others will find the member gone.
            with contextlib.suppress(TransportError, Fenced), self.server.briefly():
                member.call(scripts.LEAVE, **ending(error))
            member.payloads.retire()
        self.current = None
        self.server.close()
        limit = time.monotonic() + self._patience(1.0)
        self.listener.close(limit - time.monotonic())
        if self._presence is not None:
            self._presence.close()
        if self._finalizer is not None:
            atexit.unregister(self._close_at_exit)
            self._finalizer.cancel()
        for thread in self._threads.values():
            if thread is not threading.current_thread() and thread.is_alive():
                thread.join(max(0.0, limit - time.monotonic()))
