"""The process that holds environments and answers a pool's orders, each once and in turn."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rl_transport._base.arguments import integers
from rl_transport._base.errors import CodecError, Finished
from rl_transport._base.operations import operation
from rl_transport._channel.end import OUT_OF_REACH
from rl_transport._channel.responder import Incoming, Responder
from rl_transport._objects.envs import scripts
from rl_transport._objects.envs.messages import HEAD, Mode, read_bare
from rl_transport._objects.envs.roster import OUTSIDE
from rl_transport._objects.envs.spaces import register_spaces
from rl_transport._objects.envs.stepping import Stepper
from rl_transport._payload.reader import Reading
from rl_transport._run.client import Seat
from rl_transport._run.handle import Handle
from rl_transport._run.run import Run
from rl_transport._run.waiting import stop_if_cancelled
from rl_transport._values.codec import Frame, encode

_MOST_AT_ONCE = 1024
_FIRST_WAIT_SECONDS = 0.02
_USUAL = Reading()


@operation
def serve_env(
    run: Run,
    make_env: Callable[..., Any],
    ids: Iterable[int],
    *,
    name: str = "envs",
    via: str = "auto",
    compress: bool = False,
) -> None:
    """Make one environment for each id, and serve them until their `EnvPool` closes.

    `make_env` gets the id if it requires an argument. An environment's exception goes to the pool,
    and serving goes on. A later call for one of the same ids takes over; this one then raises
    `LeaseLost`.
    """
    serve(run, make_env, ids, OUTSIDE, name=name, via=via, compress=compress)


def serve(
    run: Run,
    make_env: Callable[..., Any],
    ids: Iterable[int],
    tag: str,
    *,
    name: str,
    via: str,
    compress: bool,
    shielded: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
) -> None:
    """`shielded` keeps a request to stop from cutting a block short."""

    def close(env: Any) -> None:
        with shielded():
            env.close()

    numbers = integers("ids", ids)
    if not numbers or len(set(numbers)) < len(numbers):
        raise ValueError("ids must hold at least one id and none twice")
    wants_id = takes_id(make_env)
    fields = {"role": "server", "ids": " ".join(map(str, numbers)), "tag": tag}
    with (
        _Server(run, name, fields, via, compress) as server,
        contextlib.ExitStack() as made,
    ):
        responder, envs = server.open_responder(), {}
        for number in numbers:
            with shielded():
                env = envs[number] = make_env(number) if wants_id else make_env()
                if hasattr(env, "close"):
                    made.callback(close, env)
        register_spaces()
        server.serve(responder, envs)


def takes_id(make_env: Callable[..., Any]) -> bool:
    if callable(make_env):
        try:
            signature = inspect.signature(make_env)
        except ValueError:  # a class from an extension module may have none
            return False
        for arguments in ((), (0,)):
            with contextlib.suppress(TypeError):
                signature.bind(*arguments)
                return bool(arguments)
    raise TypeError(f"make_env must be a function of the id or of nothing, not {make_env!r}")


class _EnvResponder(Responder):
    """Lists itself for the pool to find, and stops with `Finished` once that has closed."""

    def _announce(self, seat: Seat, file: str) -> None:
        client, named = self.client, {"file": file, "opened": seat.fields["opened"]}
        reply = client.with_seat(
            lambda now: now is seat and client.call_from(seat, scripts.SERVE, **named)
        )
        if not reply:
            self.note_news()
        elif reply.status == b"finished":
            raise Finished(f"the pool of {client.title} has closed")

    def take_orders(self) -> list[Incoming]:
        """A pool withdraws no order, so there is no need to read on before these are handed out."""
        stop_if_cancelled()
        self.pump.with_turn(self._read_if_idle)
        if self._error is not None or not self.waiting:
            return self.take(_MOST_AT_ONCE, 0.0, self._describe)
        with self._lock:
            taken = list(self.waiting)
            self.waiting.clear()
        return taken

    def _read_if_idle(self) -> None:
        """It is brief, since a thread that reads for itself does not see that it is cancelled."""
        if self._is_idle():
            self.pump.read(_FIRST_WAIT_SECONDS)

    def part(self) -> None:
        """Its environments end with it, so it does not wait for its last replies to be read."""
        with self._lock:
            self._sending.check()

    def _describe(self, elapsed: str) -> str:
        return f"no pool has asked anything of {self.client.title} for {elapsed}"


class _Series:
    """The numbered orders of one pool. An order that comes again gets the reply that it had."""

    def __init__(self, responder: Responder, stepper: Stepper, name: bytes, first: int) -> None:
        self.name = name
        self.stepper = stepper
        self._responder = responder
        self._next = first
        self._early: dict[int, list[tuple[Incoming, Any]]] = {}
        """By serial, each copy of an order that has come, with its head."""
        self._replies: dict[int, Frame] = {}

    def admit(self, incoming: Incoming, head: Any) -> None:
        serial, oldest, replies = head[2], head[3], self._replies
        while replies and (first := next(iter(replies))) < oldest:
            del replies[first]
        if serial == self._next and not self._early:  # as usual
            if (reply := self._carry_out(incoming, head)) is not None:
                self._settle(reply, [(incoming, reply)])
        elif serial in replies:
            self._responder.reply([(incoming, replies[serial])], None)
        elif serial < self._next:
            self._responder.fail([incoming], "its reply has been read already")
        else:
            self._early.setdefault(serial, []).append((incoming, head))
        while self._early and (copies := self._early.pop(self._next, None)):
            for copy in copies:
                if (reply := self._carry_out(*copy)) is not None:
                    self._settle(reply, [(each, reply) for each, _ in copies])
                    break

    def _settle(self, reply: Frame, answers: list[tuple[Incoming, Frame]]) -> None:
        self._replies[self._next] = reply
        self._next += 1
        self._responder.reply(answers, None)

    def _carry_out(self, incoming: Incoming, head: Any) -> Frame | None:
        """None if this copy's slot has gone. The pool then sends another."""
        _, _, _, key, body = incoming.message
        try:
            order = self._responder.decode(body, _USUAL) if body else read_bare(key)
        except CodecError as error:
            return encode({"refusal": f"its server cannot read the request: {error}"})
        if order is OUT_OF_REACH:
            self._responder.lose(incoming)
            return None
        return self.stepper.carry_out(range(*head[6:]), order, incoming.link.via == "shm", head[5])


class _Server(Handle):
    """The handle with which `serve` takes orders. It obeys the newest pool that it has heard."""

    def __init__(
        self, run: Run, name: str, fields: Mapping[str, str], via: str, compress: bool
    ) -> None:
        self._client, self._ends = scripts.open_seat(run, name, fields, via, compress)

    @operation
    def open_responder(self) -> _EnvResponder:
        return self._ends.open(_EnvResponder)

    @operation
    def serve(self, responder: _EnvResponder, envs: Mapping[int, Any]) -> None:
        series, highest_term = None, 0
        try:
            while True:
                for incoming in responder.take_orders():
                    head = HEAD.unpack_from(incoming.message.key)
                    name, term, _, oldest, mode = head[:5]
                    if series is None or name != series.name:
                        if term < highest_term:
                            responder.fail([incoming], "a newer pool has taken it over")
                            continue
                        if series is not None:
                            series.stepper.close()
                        stepper = Stepper(self._client, envs, Mode(mode))
                        series = _Series(responder, stepper, name, oldest)
                    if term > highest_term:
                        highest_term = term
                    series.admit(incoming, head)
        except Finished:
            return
        finally:
            if series is not None:
                series.stepper.close()
