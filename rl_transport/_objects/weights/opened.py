"""A version that a reader holds open, to go through its tensors one at a time."""

from collections.abc import Callable, Iterator
from typing import Any

from rl_transport._base.errors import Closed, Gone
from rl_transport._base.operations import limit_time, operation
from rl_transport._objects.weights.reading import UNREADABLE, Read
from rl_transport._payload.reader import reading
from rl_transport._run.block import Block, End
from rl_transport._run.upkeep import Upkeep


class OpenVersion(Block):
    """One version of the weights, which stays stored until this is closed."""

    def __init__(self, read: Read, end: End, on_read: Callable[[], None], upkeep: Upkeep) -> None:
        super().__init__(end, upkeep, ends_unentered=True)
        self.version = read.label
        self._read, self._on_read = read, on_read

    @operation
    def tensors(
        self, *, timeout: float | None = None, copy: bool = True, device: Any = None
    ) -> Iterator[tuple[str, Any]]:
        """Yields each name and its tensor, in published order and in bounded memory.

        Nested names are joined by dots. Unlike other reads, this may fail midway.
        """
        self._check_open()
        limit_time(timeout)
        try:
            for pair in self._read.tensors(reading(copy, device)):
                yield pair
                del pair  # or two tensors would be alive while the next is made
                self._check_open()
                limit_time(timeout)  # each item is an operation of its own
        except UNREADABLE as error:
            self._read.note_failure(error)
            raise Gone(f"{self._read.title} can no longer be read: {error}") from None
        self._on_read()

    def _check_open(self) -> None:
        if self._end is None:
            raise Closed(f"{self._read.title} has been closed; read its tensors inside the block")
