"""Which of a service's servers gets a call."""

import random
from dataclasses import dataclass
from typing import Any

import xxhash

from rl_transport._base.errors import WorkerFailed
from rl_transport._base.text import amount, printable
from rl_transport._channel.caller import MOST_BYTES, MOST_CALLS, Call, Caller
from rl_transport._channel.links import Link
from rl_transport._objects.service import scripts
from rl_transport._run.client import ObjectClient, Seat
from rl_transport._run.scripts import fields_of

_SHARES = 2**14
"""Keys are hashed to so many shares, so that what is stored for them has a bound."""
_SHARES_AT_ONCE = 128
_MOST_SERVERS_LOST = 5


@dataclass(slots=True, eq=False)
class ServiceCall(Call):
    """A call, and the servers that have ended before they answered it."""

    servers_lost: frozenset[str] = frozenset()


def _share_of(key: bytes) -> int:
    return xxhash.xxh3_64_intdigest(key) % _SHARES


class ServiceCaller(Caller):
    """A call with a key goes to the server that has its share, and any other to the least busy."""

    def __init__(self, client: ObjectClient, **options: Any) -> None:
        super().__init__(client, **options)
        self._version = b""
        self._servers: dict[str, str] = {}
        self._silent: set[str] = set()
        self._owners: dict[int, str] = {}
        self._good: list[Link] = []
        """The links to the servers that are likely to answer or, if there are none, to all."""
        self._turn = random.SystemRandom().randrange(scripts.MOST_SERVERS)

    def _choose(self, call: Call) -> Link | None:
        if call.key:
            owner = self._owners.get(_share_of(call.key), "")
            return self.links.get(owner) if owner in self._servers else None
        if len(good := self._good) < 2:
            return good[0] if good else None
        self._turn += 1
        first, second = good[self._turn % len(good)], good[(self._turn + 1) % len(good)]
        return first if len(first.calls) <= len(second.calls) else second

    def _on_closed(self, link: Link) -> None:
        self._good = [each for each in self._good if each is not link]
        super()._on_closed(link)

    def _on_cut_off(self, call: Call, responder: str) -> None:
        """A request that brings its server down must not go through all of them for ever."""
        assert isinstance(call, ServiceCall)
        call.servers_lost |= {responder}
        if len(call.servers_lost) == _MOST_SERVERS_LOST:
            message = f"{_MOST_SERVERS_LOST} servers of {self.client.title} in a row have ended"
            self._settle(call, WorkerFailed(f"{message} before they answered this call"))

    def _look_for_responders(self, seat: Seat, has_news: bool) -> None:
        if not (has_news or self.is_waiting):
            return
        self.client.note_read()  # so its failure is not taken for that of a server to be
        with self._lock:
            unsent = list(self.unsent)
        keyed = {_share_of(call.key) for call in unsent if call.key}
        shares = [each for each in keyed if self._owners.get(each) not in self._servers]
        asked, named = shares[:_SHARES_AT_ONCE], {"known": self._version, "waits": len(unsent)}
        reply = self.client.call(scripts.ROSTER, asked, opened=seat.fields["opened"], **named)
        with self._lock:
            self._version, self._silent = reply.version, set(map(bytes.decode, reply.silent))
            if reply.servers is not None:
                self._servers = fields_of(reply.servers)
            self._owners.update(zip(asked, map(bytes.decode, reply.shares), strict=False))
            self._follow(seat, self._servers)
            self._rank_links()
            if reply.failures and not self.links:
                self._fail_unsent(reply.failures)
        if reply.shares and len(shares) > len(asked):
            self._ask_for_upkeep()

    def _rank_links(self) -> None:
        """Calls without a key leave a server that has fallen silent, if there is another."""
        living = [link for peer, link in self.links.items() if peer in self._servers]
        unlikely = [link for link in living if link.peer in self._silent | self.doubtful]
        self._good = [link for link in living if link not in unlikely] or unlikely
        for link in unlikely if len(unlikely) < len(living) else ():
            if calls := [call for call in link.calls.values() if not (call.key or call.outcome)]:
                self._move(calls)
                self._say_what_is_wanted(link)

    def _fail_unsent(self, failures: list[bytes]) -> None:
        notes = "\n".join(printable(note.decode(errors="replace").rstrip()) for note in failures)
        for call in self.unsent:
            self._settle(
                call, WorkerFailed(f"nobody is left to serve {self.client.title}:\n{notes}")
            )
        self.unsent = {}

    def describe(self, call: Call, elapsed: str) -> str:
        title, link = self.client.title, call.link
        if self._server.is_away and (link is None or link.via == "redis"):
            where = self._server.address
            return f"a call of {title} has waited for {elapsed}, and cannot reach Redis at {where}"
        if link is not None:
            why = "has not answered it"
            if link.peer in self._silent:
                why = "sends no heartbeat: it is busy, paused or hung"
            return f"a call of {title} has waited for {elapsed}, and its server {why}"
        if not self._servers:
            return f"nobody serves {title} after {elapsed}: no handle has called batches()"
        if self._has_room_for(call):
            return f"a call of {title} has not been sent in {elapsed}: its server is being found"
        return (
            f"a call of {title} has not been sent in {elapsed}. A handle has at most "
            f"{MOST_CALLS:,} calls and {amount(MOST_BYTES)} with its servers, and those have yet "
            "to be answered"
        )
