"""Deciding whose fault an error is.

Objects delete a value for every reader when it is `Damaged`. So that type is raised only by a check
that has found bytes which no writer produces. Any error that nobody foresaw is the reader's own.
"""

from typing import NoReturn

from rl_transport._base.errors import CodecError, Damaged


def malformed(reason: str) -> Damaged:
    return Damaged(f"the frame is malformed: {reason}")


def blame_reader(error: Exception, what: str, kind: type[CodecError] = CodecError) -> NoReturn:
    """Raise an error which says that `what` failed in this process, and leaves the value stored."""
    if isinstance(error, MemoryError):
        raise error
    raise kind(f"{what} raised {repr(error)[:2000]}") from error
