"""What a writer holds for the length of a `with` block: a place in the pace, or as a producer."""

import os
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar

from rl_transport._errors import TransportError
from rl_transport._text import log

_BlockT = TypeVar("_BlockT", bound="Block")


class Block:
    """Ends once: with its `with` block, or by `close`."""

    def __init__(self, end: Callable[[BaseException | None], None]) -> None:
        self._endings = [end]
        self._pid = os.getpid()

    def close(self) -> None:
        self.__exit__(None, None, None)

    def __enter__(self: _BlockT) -> _BlockT:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if self._endings and self._pid == os.getpid():
                self._endings.pop()(error)
        except TransportError as failure:
            if error is None:
                raise
            log.warning("while leaving a block: %s", failure)  # its own error is the one to raise


class Slot(Block):
    """The right to put one rollout of `version`. Leaving the block without it gives that up."""

    def __init__(
        self,
        version: int | None,
        put: Callable[..., int],
        cancel: Callable[[BaseException | None], None],
    ) -> None:
        super().__init__(cancel)
        self.version = version
        self._put = put

    def put(
        self,
        value: Any,
        *,
        version: int | None = None,
        confirm: bool = True,
        timeout: float | None = None,
    ) -> int:
        if version is not None and version != self.version:
            raise ValueError(f"this slot was reserved for version {self.version}, not {version}")
        if not self._endings:
            raise ValueError("a slot takes one item, inside its block; call reserve() for another")
        pushed = self._put(value, confirm, timeout)
        self._endings.clear()
        return pushed
