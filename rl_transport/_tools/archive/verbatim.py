"""Reading and writing frames as they are, so that no value has to be understood on the way."""

import threading
from typing import Any

from rl_transport._base.errors import TransportError
from rl_transport._base.operations import limit_time, operation
from rl_transport._delivery.limits import Limits
from rl_transport._objects.queue import Queue
from rl_transport._objects.queue import writing as queues
from rl_transport._objects.replay import ReplayBuffer
from rl_transport._objects.replay import buffer as buffers
from rl_transport._payload.entry import Entry
from rl_transport._payload.record import labels_of
from rl_transport._payload.writer import Writer
from rl_transport._run.client import ObjectClient
from rl_transport._run.handle import Handle, client_of
from rl_transport._server.replies import Reply
from rl_transport._tools.archive.outline import outline
from rl_transport._tools.archive.rows import Loadable, Origin, Value
from rl_transport._values.codec import Frame
from rl_transport._values.codec.frame import SECTION_ALIGNMENT


def _keep_frame(data: Any, *, gpu_data: Any = None, **options: Any) -> Value:
    frame = Frame.of(data)
    if gpu_data is not None:
        frame.gpu_parts = [(len(data) + -len(data) % SECTION_ALIGNMENT, gpu_data)]
    whole = frame.to_bytes()
    return Value(whole, outline(whole))


class VerbatimQueue(Queue):
    """A queue whose items hold their frames, undecoded."""

    _decode = staticmethod(_keep_frame)


class VerbatimBuffer(ReplayBuffer):
    """A replay buffer whose items hold their frames, undecoded."""

    _decode = staticmethod(_keep_frame)


def origin_of(handle: Handle) -> Origin:
    client = client_of(handle)
    epoch = client.seat().member.epoch
    return Origin(client.membership.name, epoch, client.type.kind.name, client.name)


def check(stop: threading.Event | None) -> None:
    if stop is not None and stop.is_set():
        raise TransportError("stopped on request")


class FrameWriter(Handle):
    """A second handle on a queue or a replay buffer. `stop` ends a write that waits for room."""

    @operation
    def __init__(
        self,
        into: Queue | ReplayBuffer,
        timeout: float | None,
        stop: threading.Event | None,
        *,
        restores: bool,
        keeps_all: bool,
    ) -> None:
        limit_time(timeout)
        like = client_of(into)
        fields = {"role": like.type.kind.name}
        self._client = ObjectClient(like.run, like.name, like.type, {}, fields, reads=False)
        self._is_queue, limits = isinstance(into, Queue), Limits(self._client)
        if self._is_queue:
            destination = queues.queue_destination(limits)
        else:
            destination = buffers.replay_destination(
                self._client, limits, restores=restores, keeps_all=keeps_all
            )

        def on_reply(reply: Reply, taken: list[Entry]) -> None:
            destination.on_reply(reply, taken)
            if reply.status != b"ok":
                check(stop)

        via = like.fields["via"]
        self._writer = Writer(self._client, destination._replace(on_reply=on_reply), via)
        self.confirmed = 0
        """How many items the server has taken."""

    @operation
    def write(self, items: list[Loadable], timeout: float | None) -> None:
        entries = [self._entry(item, position) for position, item in enumerate(items)]
        if self._is_queue:
            entries = self._writer.bundled(entries, queues.version_of)
        try:
            limit_time(timeout)
            self._writer.write(entries)
        finally:
            self.confirmed += len(items) - sum(1 for each in entries for _ in each.unconfirmed())

    def _entry(self, item: Loadable, position: int) -> Entry:
        version = item.labels.get("version")
        if self._is_queue:
            labels = labels_of(item.labels.get("worker"), version)
            return queues.entry_of(item.frame, labels, position)
        return buffers.entry_of(item.frame, item.labels.get("priority"), version, position)
