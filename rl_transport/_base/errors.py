"""Everything that can go wrong, apart from bad arguments (ValueError and TypeError)."""

from collections.abc import Sequence


class TransportError(Exception):
    """Base of every error of this library."""

    unconfirmed: Sequence[int] = ()
    """Where writes with `confirm=False` have failed: which ones the server has not confirmed."""


class Timeout(TransportError, TimeoutError):
    """A wait ran out. The message says what was awaited; nothing was consumed."""


class Finished(TransportError):
    """The normal end: no more data will come, or none is accepted."""

    remainder: int = 0
    """How many items stay stored because they cannot be shared out evenly among the ranks."""


class WorkerFailed(TransportError):
    """Those who could end the wait have failed or died. The message has their tracebacks."""

    ids: Sequence[int] = ()
    """In an `EnvPool`: the environments that must be reset."""
    lost: Sequence[int] = ()
    """Those of `ids` whose server has gone. The others have raised an exception."""


class Full(TransportError):
    """A budget, the server's memory or shared memory cannot hold what was asked."""


class Gone(TransportError):
    """What was asked for has been freed."""


class LeaseLost(TransportError):
    """What this handle held has passed to another."""


class Unavailable(TransportError):
    """The server cannot be reached or used. A write that raises this may have been stored."""


class ConfigMismatch(TransportError):
    """Two processes disagree about a stored setting or the stored format."""


class CodecError(TransportError):
    """A value cannot be encoded, or stored bytes cannot be decoded."""


class Closed(ValueError):
    """The handle or its run has been closed."""


class ConnectionLost(ConnectionError):
    """The server cannot be reached now, and may come back. It never gets past `Server.retrying`."""

    is_timeout = False


class Fenced(Exception):
    """The server no longer acts for this member. The call did nothing."""

    def __init__(self, status: bytes) -> None:
        self.forgotten, self.unopened = status == b"forgotten", status == b"unopened"


class Overdue(Timeout, Unavailable):
    """The caller's timeout ran out while the server was away."""


class Outdated(Timeout):
    """Waiting longer cannot help, but the same call with newer weights can."""


class Unplaced(CodecError):
    """The reader's device is missing or full, which is no fault of the item."""


class TooLarge(CodecError):
    """The value does not fit in one frame."""


class NoSlot(Full):
    """Shared memory or GPU memory cannot take a payload."""


class OutOfReach(Unavailable):
    """A reader cannot open the writer's GPU memory."""


class Damaged(CodecError):
    """The stored bytes are at fault, so no reader will ever decode them."""
