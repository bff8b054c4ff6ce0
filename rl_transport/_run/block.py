"""What a handle holds on the server during a `with` block."""

import os
from collections.abc import Callable
from types import TracebackType
from typing import TypeAlias

from rl_transport._base.errors import Finished, TransportError
from rl_transport._base.interrupts import WithTarget, forget_watch
from rl_transport._base.operations import operation
from rl_transport._base.text import log
from rl_transport._run.upkeep import Upkeep

CUT_SHORT = RuntimeError("the start or the end of the block was interrupted")

End: TypeAlias = Callable[[BaseException | None], None]


class Block(WithTarget):
    """Ends once: with its `with` block, or by `close`."""

    def __init__(self, end: End, upkeep: Upkeep, *, ends_unentered: bool = False) -> None:
        """With `ends_unentered`, one that is dropped ends even if no `with` has begun on it."""
        self._end: End | None = end
        self._pid = os.getpid()
        was_entered = self.watch_entry()
        # An interrupt can cut off the end of a `with` block before any of our code has run.
        self._watch = upkeep.defer_until_collected(
            self,
            lambda: end(CUT_SHORT) if ends_unentered or was_entered() else None,
            is_urgent=True,
        )

    def close(self) -> None:
        self.__exit__(None, None, None)

    def _mark_ended(self) -> None:
        self._end = None
        forget_watch(self._watch)

    @operation
    def _end_once(self, error: BaseException | None) -> None:
        if self._end is not None and self._pid == os.getpid():
            self._end(error)
            self._mark_ended()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            self._end_once(error)
        except TransportError as failure:
            if error is None:
                raise
            if not isinstance(failure, Finished):  # the block's own error is the one to raise
                log.warning("while leaving a block: %s", failure)
