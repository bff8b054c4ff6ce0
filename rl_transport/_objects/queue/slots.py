"""A writer's reservation in a paced queue."""

from collections.abc import Callable
from typing import Any

from rl_transport._base.operations import limit_time, operation
from rl_transport._payload.entry import Entry
from rl_transport._payload.writer import Writer
from rl_transport._run.block import Block, End
from rl_transport._run.upkeep import Upkeep


class Slot(Block):
    """The right to put one rollout of `version`. Leaving the block without it gives that up."""

    def __init__(
        self,
        version: int | None,
        put: Callable[..., int],
        entry_for: Callable[[Any], Entry],
        writer: Writer,
        cancel: End,
        upkeep: Upkeep,
    ) -> None:
        super().__init__(cancel, upkeep)
        self.version = version
        self._has_joined = False
        self._put, self._entry_for, self._writer = put, entry_for, writer

    @operation
    def put(
        self,
        value: Any,
        *,
        version: int | None = None,
        confirm: bool = True,
        timeout: float | None = None,
    ) -> int:
        self._check(version)
        limit_time(timeout)
        pushed = self._put(value, confirm)
        self._mark_ended()
        return pushed

    def _check(self, version: int | None) -> None:
        if version is not None and version != self.version:
            raise ValueError(f"this slot was reserved for version {self.version}, not {version}")
        if self._end is None:
            raise ValueError("a slot takes one item, inside its block; call reserve() for another")

    def _entry_to_join(self, value: Any, *, version: int | None = None) -> Entry | None:
        """Only its first put is joined, or one commit could hold several."""
        self._check(version)
        is_first, self._has_joined = not self._has_joined, True
        return self._entry_for(value) if is_first else None

    def _result_of_joined(self, entry: Any) -> Any:
        self._mark_ended()
        return entry.pushed_out
