"""Gives a pool's orders to the servers that have its environments, and files their replies."""

import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from rl_transport._base.errors import CodecError
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._base.operations import dismiss, on_failure
from rl_transport._base.text import listing, log
from rl_transport._channel.end import OUT_OF_REACH
from rl_transport._channel.ends import Ends
from rl_transport._channel.packets import FAILURE, Message
from rl_transport._objects.envs import scripts
from rl_transport._objects.envs.calling import Order, PoolCaller, Question, Server
from rl_transport._objects.envs.columns import Column, join, split, take
from rl_transport._objects.envs.local_servers import LocalServers
from rl_transport._objects.envs.messages import COLUMNS, EMPTY, Ids, Mode, as_index, bare, compact
from rl_transport._objects.envs.roster import Roster
from rl_transport._objects.envs.shared_arrays import SharedArrays
from rl_transport._objects.envs.tracker import Failure, Tracker, worker_failed
from rl_transport._payload.reader import Reading
from rl_transport._run.client import ObjectClient
from rl_transport._run.waiting import Mutex, rounds
from rl_transport._values.codec import Frame, encode

T = TypeVar("T")

USUAL = Reading()
NO_RESETS: Mapping[int, Any] = {}
_NOTHING_MORE: Mapping[str, Any] = {}
_NO_INFOS: Column = {}
_CHECK_SERVERS_SECONDS = 0.1
_MOST_ROUTES = 16


class Dispatcher:
    """All of a pool's state in one process. Its methods are called inside an operation."""

    def __init__(
        self, client: ObjectClient, ends: Ends, size: int, mode: Mode, local: LocalServers | None
    ) -> None:
        self.tracker = Tracker()
        self.guard = Mutex()
        self._client, self._ends, self._local = client, ends, local
        self._title = client.title
        self._mode = int(mode)
        self._roster = Roster(size, own_servers=local is not None)
        self._routes: dict[object, dict[str, tuple[Ids, Any]]] = {}
        self._next_server_check = 0.0
        self._opened: PoolCaller | None = None

    def _caller(self) -> PoolCaller:
        if (caller := self._opened) is None:
            caller = self._opened = self._ends.open(PoolCaller)
        if caller.error or caller.failure:
            self._raise_error(caller)
        return caller

    def _raise_error(self, caller: PoolCaller) -> None:
        if self._client.is_closed:
            self._client.seat()
        error, caller.error = caller.failure or caller.error, None
        if error is not None:
            raise error.with_traceback(None)

    # Giving orders.

    def send(self, ids: Ids, actions: Column, resets: Mapping[int, Any]) -> list[Order]:
        """Waits for nothing. A reset whose environment has no server is held until it has one."""
        caller, tracker, roster = self._caller(), self.tracker, self._roster
        with self.guard.take():
            if roster.departures:
                self._act_on_departures(caller)
            if tracker.failures:
                self._raise_failures(ids)
            tracker.check_steps(ids)
            if not resets:
                return self._post(caller, self._orders(caller, ids, actions, resets))
            self._provide_servers(caller, resets, resets)
            self._raise_failures(ids)
            held = {number: resets[number] for number in roster.unserved(resets)}
            placed = {number: each for number, each in resets.items() if number not in held}
            orders = self._orders(caller, ids, actions, placed)
            self._warn_of_failures(resets)
            on_failure(tracker.hold, functools.partial(tracker.hold, held))
            tracker.hold(held)
            dismiss(tracker.hold)
            return self._post(caller, orders)

    def repeat(self, orders: list[Order], actions: Any) -> bool | None:
        """The usual vector step: the last step's orders, all received, go out with new `actions`.

        The tracker names them already. It hears of them only if a reply is slow or says more than
        that the shared arrays are filled. Then this returns False, and `receive` does the rest. It
        returns None if it has sent nothing.
        """
        caller, tracker = self._caller(), self.tracker
        with self.guard.take():
            is_news = caller.version != self._roster.version or self._roster.departures
            if is_news or tracker.failures or len(tracker.running) < len(actions):
                return None
            for order in orders:
                if not (order.bare and (packed := bare(actions[as_index(order.ids)], NO_RESETS))):
                    return None
                order.bare, order.serial, order.outcome = packed, 0, None
            on_failure(caller, functools.partial(caller.post, orders))
            caller.post(orders)
            dismiss(caller)
            caller.read_replies()
            for order in orders:
                if type(reply := order.outcome) is not Message or reply.body:
                    tracker.due.update(range(len(actions)))
                    return False
            for order in orders:
                assert order.server.arrays is not None
                order.columns = (*order.server.arrays.read(order.ids), _NO_INFOS)
                order.reply = None
                caller.close(order)
            caller.note_wait(orders[0].given_at)
        return True

    def reset(self, resets: Mapping[int, Any]) -> None:
        def give(caller: PoolCaller) -> None:
            orders = self._orders(caller, [], [], resets)
            self._warn_of_failures(resets)
            self._post(caller, orders)

        self._once_served(list(resets), resets, give)

    def ask(self, ids: list[int], question: Question) -> None:
        """Returns once the question has all its outcomes."""

        def describe(elapsed: str) -> str:
            which = listing([number for number in ids if number not in question.outcomes])
            late = f"environments {which} of {self._title} have not answered in {elapsed}"
            return late + self._note_on_silent_servers()

        self._once_served(ids, NO_RESETS, lambda caller: self._put(caller, ids, question))
        caller = self._caller()
        for _ in rounds(caller.signal, describe):
            with self.guard.take():
                self._catch_up(caller, USUAL)
            if len(question.outcomes) == len(ids):
                return

    def _once_served(
        self, ids: list[int], resets: Mapping[int, Any], give: Callable[[PoolCaller], None]
    ) -> None:
        caller, roster = self._caller(), self._roster

        def describe(elapsed: str) -> str:
            absent = listing(roster.unserved(ids))
            return f"nobody serves environments {absent} of {self._title} after {elapsed}"

        with self.guard.take():
            caller.report()  # a new server may have come
            self._next_server_check = 0.0
            self._catch_up(caller, USUAL)
            self._provide_servers(caller, ids, resets)
        for _ in rounds(caller.signal, describe):
            with self.guard.take():
                self._catch_up(caller, USUAL)
                self._raise_failures(roster.vacant(ids))
                if not roster.unserved(ids):
                    return give(caller)

    def _route(self, ids: Ids) -> dict[str, tuple[Ids, Any]]:
        """For each server's seat, its share of these ids in rising order, and their places."""
        key = ids if type(ids) is range else tuple(ids)
        if (route := self._routes.get(key)) is None:
            places, seats = defaultdict(list), self._roster.seats
            for place in sorted(range(len(ids)), key=ids.__getitem__):
                places[seats[ids[place]]].append(place)
            if len(self._routes) >= _MOST_ROUTES:
                self._routes.clear()
            route = self._routes[key] = {
                seat: (compact([ids[place] for place in own]), as_index(compact(own)))
                for seat, own in places.items()
            }
        return route

    def _orders(
        self, caller: PoolCaller, ids: Ids, actions: Column, resets: Mapping[int, Any]
    ) -> list[Order]:
        """One for each server. Nothing is changed yet, so an error leaves nothing half sent."""
        steps, restarts = self._route(ids), self._route(list(resets)) if resets else {}
        orders = []
        for seat in steps | restarts if resets else steps:
            own, index = steps.get(seat) or ([], slice(0))
            column, keywords = take(actions, index), NO_RESETS
            if seat in restarts:
                keywords = {number: resets[number] for number in restarts[seat][0]}
                own = compact(sorted([*own, *keywords]))
            if type(own) is range and (packed := bare(column, keywords)):
                server = caller.servers.get(seat) or self._new_server(caller, seat)
                orders.append(Order(EMPTY, server=server, ids=own, resets=keywords, bare=packed))
                continue
            body = {"actions": join(column) if type(column) is list else column, "resets": keywords}
            try:
                orders.append(self._order(caller, seat, own, body, keywords))
            except CodecError:
                self._blame(zip(ids, split(actions, len(ids)), strict=True), resets.items())
                raise
        return orders

    def _put(self, caller: PoolCaller, ids: list[int], question: Question) -> None:
        """Each environment gets a copy of the arguments, since it may keep or change them."""
        orders = []
        for seat, (own, _) in self._route(ids).items():
            try:
                body = {"questions": [question.asked] * len(own)}
                orders.append(self._order(caller, seat, own, body, NO_RESETS))
            except CodecError:
                self._blame([(own[0], question.asked)])
                raise
            orders[-1].question = question
        self._post(caller, orders)

    def _order(
        self, caller: PoolCaller, seat: str, ids: Ids, body: Any, resets: Mapping[int, Any]
    ) -> Order:
        if type(ids) is not range:
            body["ids"] = ids
        frame: Frame = encode(body, self._client.membership.allow_pickle)
        frame.detach()  # it may be sent later, or again
        server = caller.servers.get(seat) or self._new_server(caller, seat)
        return Order(frame, server=server, ids=ids, resets=resets)

    def _new_server(self, caller: PoolCaller, seat: str) -> Server:
        return caller.servers.setdefault(seat, Server(seat, self._mode))

    def _blame(self, *values: Iterable[tuple[int, Any]]) -> None:
        """Raise an error that names the environment whose value cannot travel."""
        for number, value in (pair for each in values for pair in each):
            try:
                encode(value, self._client.membership.allow_pickle)
            except CodecError as error:
                raise CodecError(f"environment {number}: {error}") from None

    def _post(self, caller: PoolCaller, orders: list[Order]) -> list[Order]:
        """An interrupt does not stop this halfway, so the servers and the tracker always agree."""
        on_failure(caller, functools.partial(self._hand_over, caller, orders))
        self._hand_over(caller, orders)
        dismiss(caller)
        return orders

    def _hand_over(self, caller: PoolCaller, orders: list[Order]) -> None:
        for order in orders:
            if not order.serial and order.question is None:
                self.tracker.posted(order)
        caller.post(orders)

    def _warn_of_failures(self, resets: Iterable[int]) -> None:
        if self.tracker.failures and (unreported := self.tracker.take_failures(resets)):
            log.warning("%s\nIt is being reset.", worker_failed(self._title, unreported))

    def _raise_failures(self, ids: Iterable[int]) -> None:
        if self.tracker.failures and (failures := self.tracker.take_failures(ids)):
            raise worker_failed(self._title, failures)

    # Taking replies.

    def read_now(self) -> None:
        """Take in what has arrived, without waiting for more."""
        self._caller().catch_up()

    def receive(self, enough: float, or_all: bool, how: Reading, hand_out: Callable[[], T]) -> T:
        """Once `enough` results are ready `or_all` that are due, call `hand_out` with the guard."""
        caller, tracker, started = self._caller(), self.tracker, time.monotonic()
        if enough == math.inf and tracker.due and not tracker.failures:
            caller.read_replies()
        for _ in rounds(caller.signal, self._describe_wait):
            with self.guard.take():
                self._catch_up(caller, how)
                if tracker.failures:
                    self._raise_failures(tracker.failures)
                if len(tracker.ready) >= enough or (or_all and not tracker.due):
                    caller.note_wait(started)
                    result = hand_out()
                    break
        return result

    def _describe_wait(self, elapsed: str) -> str:
        with self.guard.take():
            tracker = self.tracker
            count, due, held = len(tracker.ready), sorted(tracker.due), sorted(tracker.unplaced)
        awaited = f"environments {listing(due)} have yet to answer{self._note_on_silent_servers()}"
        awaited += f". Nobody serves {listing(held)}" if held else ""
        return f"{self._title} has {count} replies after {elapsed}; " + (
            awaited if due else "no more have been asked for"
        )

    def _note_on_silent_servers(self) -> str:
        """Words to add to a timeout's message."""
        with self.guard.take():
            silent = self._roster.served_by(self._caller().silent)
        if not silent:
            return ""
        return f". The server of {listing(silent)} sends no heartbeat: it is busy, paused or hung"

    def _catch_up(self, caller: PoolCaller, how: Reading) -> None:
        """With the guard. It asks Redis nothing, unless the servers have changed."""
        if caller.error or caller.failure:
            self._raise_error(caller)
        roster, has_ended = self._roster, False
        if self._local and (caller.has_lost_link or time.monotonic() >= self._next_server_check):
            caller.has_lost_link = bool(caller.doubtful)
            self._next_server_check = time.monotonic() + _CHECK_SERVERS_SECONDS
            has_ended = bool(self._local.ended())
        if has_ended or caller.version != roster.version:
            self._follow_servers(caller, how)
        if caller.arrived:
            self._file_replies(caller, how)
        if roster.departures:
            self._act_on_departures(caller)
        if (held := self.tracker.unplaced) and (
            resets := {number: each for number, each in held.items() if number in roster.seats}
        ):
            self._post(caller, self._orders(caller, [], [], resets))

    def _file_replies(self, caller: PoolCaller, how: Reading) -> None:
        for order in list(caller.arrived):
            if type(message := order.outcome) is not Message:
                continue
            if order.serial in order.server.open:
                reply = _NOTHING_MORE if not message.body else self._read(caller, order, how)
                if reply is OUT_OF_REACH:
                    caller.ask_again(order)
                    continue
                self._file(order, reply)
            caller.close(order)

    def _read(self, caller: PoolCaller, order: Order, how: Reading) -> Any:
        message, server = order.outcome, order.server
        assert isinstance(message, Message)
        if message.kind == FAILURE:
            caller.report()  # which raises if a newer pool is the reason
            is_outdated = caller.is_outdated(order)
            return OUT_OF_REACH if is_outdated else {"refusal": caller.text_of(message)}
        try:
            reply = caller.decode(message.body, how)
        except CodecError as error:
            return {"refusal": f"its reply cannot be read: {error}"}
        if reply is not OUT_OF_REACH and "arrays" in reply:
            member = self._client.seat().member
            try:
                server.arrays = SharedArrays.open(member, reply["arrays"])
            except unless_interrupt(OSError) as error:
                return {"refusal": f"its server's shared memory cannot be opened: {error}"}
        return reply

    def _file(self, order: Order, reply: Mapping[str, Any]) -> None:
        tracker, ids, arrays = self.tracker, order.ids, order.server.arrays
        if "refusal" in reply:
            reply = {"failures": dict.fromkeys(ids, reply["refusal"])}
        if failures := reply.get("failures"):
            ids = [number for number in ids if number not in failures]
            for number, note in failures.items():
                tracker.failed(order, number, Failure(note))
        if order.question is not None:
            answers = zip(reply.get("answers", ()), strict=True)
            order.question.outcomes.update(zip(ids, answers, strict=True))
        elif ids:
            columns = (*(arrays.read(ids) if arrays else [None] * 4), _NO_INFOS)
            if reply:
                columns = tuple(map(reply.get, COLUMNS, columns))
            order.answered, order.columns, order.reply = ids, columns, reply
            tracker.answered(order)

    # Following the servers.

    def start_servers(self, ids: Iterable[int]) -> None:
        if self._local is not None:
            for share in self._local.shares_of(ids):
                self._roster.expect(share, self._local.start(share))

    def _provide_servers(
        self, caller: PoolCaller, ids: Iterable[int], resets: Mapping[int, Any]
    ) -> None:
        """A process of the pool's own that hangs is ended, if all that it serves is being reset."""
        roster = self._roster
        for share in self._local.shares_of(resets) if self._local and caller.silent else ():
            is_silent = roster.seats.get(share[0], "").encode() in caller.silent
            if is_silent and all(number in resets for number in share):
                self._routes.clear()
                roster.dismiss(share, "its process had stopped answering")
                self._act_on_departures(caller)
        if vacant := roster.vacant(ids):
            self.start_servers(vacant)

    def _follow_servers(self, caller: PoolCaller, how: Reading) -> None:
        version, local = caller.version, self._local
        entries = scripts.read_roster(self._client, "environments")
        ended = local.ended() if local else {}  # after the roster, which may tell of a death
        caller.catch_up()  # what a server has sent before it ended must not count as lost
        self._file_replies(caller, how)
        if local is not None and local.is_stopped:  # another thread is closing the pool
            return
        self._routes.clear()
        self._roster.update(version, entries, int(self._client.seat().fields["opened"]))
        for share, note in ended.items():
            assert local is not None
            self._roster.dismiss(share, note)
            local.discard(share)
        caller.signal.ring()

    def _act_on_departures(self, caller: PoolCaller) -> None:
        """A reset or a question goes to any new server. A step never does."""
        tracker, notes, seats = self.tracker, self._roster.departures, self._roster.seats
        tracker.departed(notes, seats)
        for seat in caller.servers.keys() - set(seats.values()):
            if (server := caller.servers.get(seat)) is None:
                continue
            for order in caller.open_orders(server):
                for number in order.ids:
                    if not tracker.is_wanted(order, number):
                        continue
                    if number in seats and number in order.resets:
                        tracker.hold({number: order.resets[number]})
                    elif number in seats and order.question is not None:
                        self._put(caller, [number], order.question)
                    else:
                        note = notes.get(number, "its server has ended")
                        tracker.failed(order, number, Failure(note, lost=True))
            caller.drop(server)
        self._roster.departures = {}
