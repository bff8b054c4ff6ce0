"""The handle of a service, for callers and for servers."""

import functools
import operator
import time
from collections.abc import Iterator
from typing import Any

import msgpack

from rl_transport._base.arguments import MAX_BATCH, choice, flag, integer, seconds
from rl_transport._base.errors import Closed, CodecError, WorkerFailed
from rl_transport._base.operations import limit_time, on_failure, operation
from rl_transport._base.text import printable
from rl_transport._channel.end import OUT_OF_REACH
from rl_transport._channel.ends import Ends
from rl_transport._channel.packets import FAILURE, NO_VERSION, Message
from rl_transport._channel.pump import PumpSignal
from rl_transport._channel.responder import Incoming
from rl_transport._objects.service import scripts
from rl_transport._objects.service.calling import ServiceCall, ServiceCaller
from rl_transport._objects.service.requests import Request, Requests, fail
from rl_transport._objects.service.serving import ServiceResponder
from rl_transport._payload.reader import Reading, reading
from rl_transport._run.client import ObjectClient
from rl_transport._run.handle import Handle
from rl_transport._run.run import Run
from rl_transport._run.waiting import rounds
from rl_transport._values.codec import decode, encode
from rl_transport._values.items import Item

_MOST_KEY_BYTES = 4096
_USUAL = Reading()


class Reply(Item):
    """An item whose key is that of its call, so it may have none without being a filler."""

    __slots__ = ()

    @property
    def is_filler(self) -> bool:
        return False


class Service(Handle):
    """Request and reply, batched at the server: inference for actors, generation, rewards, tools.

    Callers use `call`, and servers go through `batches`. A handle is a server from its first
    `batches` until it is closed. A dead server's requests go to another, so a request may be
    served twice, but its caller gets one reply. With `via="auto"`, the two ends talk over a Unix
    socket if they share a host, and else through Redis.
    """

    @operation
    def __init__(self, run: Run, name: str, *, via: str = "auto", compress: bool = False) -> None:
        choice("via", via, ("auto", "redis"))
        flag("compress", compress)
        self._client = ObjectClient(
            run, name, scripts.SERVICE, {}, {"role": "service"}, reads=False
        )
        self._ends = Ends(self._client, via, compress)

    @operation
    def call(
        self,
        request: Any,
        *,
        key: int | str | bytes | None = None,
        timeout: float | None = None,
        copy: bool = True,
        device: Any = None,
    ) -> Item:
        """Send a request and wait for the reply, which has the version that its server gave it.

        Calls with one `key` go to one server, for as long as that lives. Raises `WorkerFailed` if
        the server fails the request, or if all servers have failed.
        """
        if timeout is not None:
            limit_time(timeout)
        how = _USUAL if copy is True and device is None else reading(copy, device)
        caller, allow_pickle = self._ends.open(ServiceCaller), self._client.membership.allow_pickle
        call = ServiceCall(encode(request, allow_pickle), b"" if key is None else _packed_key(key))
        on_failure(call, functools.partial(caller.finish, call))
        if usual := caller.exchange(call):
            version = None if usual[1] == NO_VERSION else usual[1]
            value = decode(usual[0], allow_pickle=allow_pickle, device=how.device)
            return Reply(value, key, None, version, None, 1, "shm")
        while True:
            if call.outcome is None:
                call.signal = PumpSignal(caller.pump)
                for _ in rounds(call.signal, functools.partial(caller.describe, call)):
                    if call.outcome is not None:
                        break
            if type(reply := call.outcome) is not Message:
                assert isinstance(reply, Exception)
                raise type(reply)(*reply.args)
            if reply.kind == FAILURE:
                note = printable(caller.text_of(reply).rstrip())
                raise WorkerFailed(f"a call of {self._client.title} has failed: {note}")
            if (value := caller.decode(reply.body, how)) is not OUT_OF_REACH:
                break
            caller.send_again(call)
        via = call.link.via if call.link else "redis"
        caller.finish(call)
        return Reply(value, key, None, reply.version, None, len(call.servers_lost) + 1, via)

    def batches(
        self,
        size: int,
        *,
        linger: float = 0.0,
        timeout: float | None = None,
        copy: bool = True,
        device: Any = None,
    ) -> Iterator[Requests]:
        """Up to `size` waiting requests at a time, until this handle is closed.

        It yields as soon as there is one, or after waiting `linger` seconds for more. `timeout`
        applies to each batch.
        """
        most, pause = integer("size", size, 1, MAX_BATCH), seconds("linger", linger)
        self._client.seat()
        # `iter` is written in C, so no interrupt can fall between a batch and its delivery.
        take = functools.partial(self._next_batch, most, pause, timeout, reading(copy, device))
        return _closable(iter(take, None))

    @operation
    def _next_batch(
        self, most: int, linger: float, timeout: float | None, how: Reading
    ) -> Requests | None:
        if timeout is not None:
            limit_time(timeout)
        requests: list[Request] = []
        try:
            responder = self._ends.open(ServiceResponder)
            while not requests:
                since = responder.waits_since = time.monotonic()
                try:
                    taken = responder.take(most, linger, responder.describe)
                finally:
                    responder.waits_since = None
                    responder.counts["reader_wait_us"] += int((time.monotonic() - since) * 1e6)
                requests = [found for each in taken if (found := _decoded(responder, each, how))]
        except Closed:
            return None
        responder.counts["batches"] += 1
        return Requests(requests, responder)

    @operation
    def stats(self) -> dict[str, Any]:
        """The service's counters. Those of other servers may be about a second old."""
        if (responder := self._ends.opened(ServiceResponder)) is not None:
            responder.report()
        return super().stats()


def _closable(batches: Iterator[Requests]) -> Iterator[Requests]:
    yield from batches


def _decoded(responder: ServiceResponder, incoming: Incoming, how: Reading) -> Request | None:
    """None if its caller has just given it up, or has been told that it cannot be read."""
    message = incoming.message
    try:
        value = responder.decode(message.body, how)
    except CodecError as error:
        fail(responder, [incoming], f"its server cannot read the request: {error}")
        return None
    if value is OUT_OF_REACH:
        responder.lose(incoming)
        return None
    key = msgpack.unpackb(message.key, unicode_errors="surrogatepass") if message.key else None
    return Request(value, key, incoming, responder)


def _packed_key(key: Any) -> bytes:
    if not isinstance(key, str | bytes):
        if not hasattr(key, "__index__"):
            raise TypeError(f"key must be an integer, text or bytes, not a {type(key).__name__}")
        key = integer("key", operator.index(key), -(2**63), 2**64 - 1)
    packed: bytes = msgpack.packb(key, unicode_errors="surrogatepass")
    if len(packed) > _MOST_KEY_BYTES + 3:
        raise ValueError(f"key is longer than {_MOST_KEY_BYTES:,} bytes")
    return packed
