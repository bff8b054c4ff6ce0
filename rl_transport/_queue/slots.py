"""A writer's reservation in a paced queue."""

from collections.abc import Callable
from typing import Any

from rl_transport._operations import operation
from rl_transport._run.block import Block, End
from rl_transport._run.cleanup import Cleanup


class Slot(Block):
    """The right to put one rollout of `version`. Leaving the block without it gives that up."""

    def __init__(
        self, version: int | None, put: Callable[..., int], cancel: End, cleanup: Cleanup
    ) -> None:
        super().__init__(cancel, cleanup)
        self.version = version
        self._put = put

    @operation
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
        if self._end is None:
            raise ValueError("a slot takes one item, inside its block; call reserve() for another")
        pushed = self._put(value, confirm, timeout)
        self._mark_ended()
        return pushed
