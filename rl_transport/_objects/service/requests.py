"""What a server gets from `Service.batches`, and answers through."""

from collections.abc import Iterable, Iterator, Sequence
from types import TracebackType
from typing import Any, overload

from rl_transport._base.arguments import version_label
from rl_transport._base.errors import CodecError
from rl_transport._base.operations import operation
from rl_transport._channel.responder import Incoming, Responder
from rl_transport._run.membership import traceback_of
from rl_transport._values.codec import encode
from rl_transport._values.collate import stack, unstack


def _reply(
    responder: Responder, requests: Sequence["Request"], values: Iterable[Any], version: Any
) -> None:
    """All values are encoded first, so that one which cannot travel leaves all unanswered."""
    label, allow_pickle = version_label(version), responder.client.membership.allow_pickle
    frames = []
    try:
        for value in values:
            frames.append(encode(value, allow_pickle))
    except CodecError as error:
        error.args = (f"reply {len(frames)}: {error}" if len(requests) > 1 else str(error),)
        raise
    if len(frames) != len(requests):
        raise ValueError(f"there are {len(frames)} replies for {len(requests)} requests")
    responder.reply(zip([each._incoming for each in requests], frames, strict=True), label)


def fail(responder: Responder, requests: Iterable[Incoming], error: BaseException | str) -> None:
    text = traceback_of(error) if isinstance(error, BaseException) else str(error)
    responder.fail(requests, f"{responder.client.membership.process_name} (failed)\n{text}")


class Request:
    """One call's `value` and `key`. Answer it once, at any time and from any thread.

    A further answer does nothing, and neither does one to a caller that has given up. If it is
    dropped without an answer, its caller gets `WorkerFailed`.
    """

    __slots__ = "_incoming", "_responder", "key", "value"

    def __init__(self, value: Any, key: Any, incoming: Incoming, responder: Responder) -> None:
        self.value = value
        self.key: int | str | bytes | None = key
        self._incoming = incoming
        self._responder = responder

    @operation
    def reply(self, value: Any, *, version: int | None = None) -> None:
        """The caller gets an `Item` with this value and version. It does not wait for that."""
        _reply(self._responder, (self,), (value,), version)

    @operation
    def fail(self, error: BaseException | str) -> None:
        """The caller gets `WorkerFailed`, with the error's traceback."""
        fail(self._responder, (self._incoming,), error)

    def __repr__(self) -> str:
        return f"<Request with key {self.key!r}>"


class Requests(Sequence[Request]):
    """Requests that were waiting together.

    `with requests:` fails those that are unanswered when an exception ends the block.
    """

    def __init__(self, requests: list[Request], responder: Responder) -> None:
        self._requests = requests
        self._responder = responder

    @property
    def values(self) -> list[Any]:
        return [request.value for request in self._requests]

    def stack(self) -> Any:
        """The values as one value of the same structure, each leaf with a new first axis."""
        return stack(self.values)

    @operation
    def reply(self, values: Iterable[Any], *, version: int | None = None) -> None:
        """Answer each request with its value."""
        if isinstance(values, dict | str | bytes):
            raise TypeError("values must have a reply for each request; see also reply_stacked")
        _reply(self._responder, self._requests, values, version)

    @operation
    def reply_stacked(self, value: Any, *, version: int | None = None) -> None:
        """Answer each request with its row of every leaf. This is the reverse of `stack`."""
        _reply(self._responder, self._requests, unstack(value, len(self._requests)), version)

    @overload
    def __getitem__(self, index: int) -> Request: ...
    @overload
    def __getitem__(self, index: slice) -> list[Request]: ...
    def __getitem__(self, index: int | slice) -> Request | list[Request]:
        return self._requests[index]

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests)

    def __repr__(self) -> str:
        return f"<Requests of {len(self)} calls>"

    def __enter__(self) -> "Requests":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None:
            fail(self._responder, [each._incoming for each in self._requests], error)
