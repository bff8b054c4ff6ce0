"""What reads return."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import MappingProxyType, TracebackType
from typing import Any, TypeVar, overload

from rl_transport._base.errors import TransportError
from rl_transport._base.operations import operation
from rl_transport._base.text import log
from rl_transport._values.collate import Packed, stack
from rl_transport._values.collate.packing import pack_like

_BatchT = TypeVar("_BatchT", bound="Batch")


@dataclass(slots=True, eq=False)
class Item:
    """One value, and what its writer said about it.

    `key` is the episode number, row or entry id. `attempt` counts from 1. `via` names the carrier
    that brought the bytes: "inline", "redis", "shm" or "cuda". `age` counts how often a table's
    row has come back as partial, and `waited` is the seconds for which it was ready before it was
    taken.
    """

    value: Any = field(repr=False)
    key: Any
    worker: int | None = None
    version: int | None = None
    steps: int | None = None
    attempt: int = 1
    via: str = "inline"
    age: int = 0
    waited: float | None = None

    @property
    def is_filler(self) -> bool:
        """Whether it only repeats a table's row, to pad a batch."""
        return self.key is None


class Batch(Sequence[Item]):
    """Items that stay stored until they are acknowledged.

    `with batch:` acknowledges when the block succeeds and releases when it raises. Whichever of
    `ack` and `release` comes first decides; later calls do nothing, except that an `ack` which
    has raised `LeaseLost` does so again. Calls in a forked child do nothing.
    """

    remaining: int | None = None
    """From a queue or a table: how many more were waiting for the same readers."""
    tokens: Mapping[str, int] = MappingProxyType({})
    """From a table: the summed lengths of each of the `token_columns`, without fillers."""
    total_tokens: Mapping[str, int] = MappingProxyType({})
    """The same over all ranks."""
    _renew: Callable[[], object] | None = None

    def __init__(
        self,
        items: list[Item],
        ack: Callable[[], object] | None = None,
        release: Callable[[], object] | None = None,
        put_back: Callable[[], object] | None = None,
    ) -> None:
        self._items = items
        self._ack = ack
        self._release = release
        self._put_back = put_back
        self._pid = os.getpid()
        self._lock = threading.Lock()

    @property
    def values(self) -> list[Any]:
        return [item.value for item in self._items]

    @property
    def keys(self) -> list[Any]:
        return [item.key for item in self._items]

    def stack(self) -> Any:
        """The values as one value of the same structure, each leaf with a new first axis."""
        return stack(self.values)

    def pack(self, max_tokens: int, **options: Any) -> list[Packed]:
        """`rt.pack` of the values without fillers, in as many micro-batches as every other rank.

        Ranks must have taken the batch from a table with `token_columns`, and pass the same
        arguments. One that has too few rows also gets micro-batches that are only padding.
        """
        values = [item.value for item in self._items]
        fillers = sum(item.is_filler for item in self._items)
        return pack_like(self._lengths_by_rank(), values, fillers, max_tokens=max_tokens, **options)

    def _lengths_by_rank(self) -> list[list[int]]:
        return []

    @operation
    def renew(self) -> None:
        """Restart the batch's `lease_timeout`. Raises `LeaseLost` if that is too late.

        It does nothing once the batch has been acknowledged or released.
        """
        if self._renew is not None and self._pid == os.getpid():
            with self._ending():
                if self._ack is not None:
                    self._renew()

    @operation
    def ack(self) -> None:
        """Say that the items have been used, so that they can be freed."""
        self._end_once(self._ack)

    @operation
    def release(self) -> None:
        """Give the items back unused, so that they can be read again."""
        self._end_once(self._release)

    @operation
    def put_back(self) -> None:
        """Undo the latest read, which nobody has looked at.

        Unlike `release`, this counts as no attempt, and a rank gets the same share again.
        """
        self._end_once(self._put_back or self._release)

    @operation
    def _give_up(self, error: BaseException | None) -> None:
        """Release it, since its reader has stopped short, with `error` if that is known."""
        self._end_once(self._release)

    def _ending(self) -> AbstractContextManager[Any]:
        return self._lock

    def _end_once(self, action: Callable[[], object] | None) -> bool:
        """Returns whether this was the call that decides."""
        if self._pid != os.getpid():
            return False
        with self._ending():
            is_open = bool(self._ack or self._release or self._put_back)
            if action is not None and is_open:
                action()
            self._ack = self._release = self._put_back = None
        return is_open

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        return self._items[index]

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Item]:
        return iter(self._items)

    def __repr__(self) -> str:
        return f"<Batch of {len(self)} items>"

    def __enter__(self: _BatchT) -> _BatchT:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.ack()
            return
        try:
            self._give_up(error)
        except TransportError as failure:  # the block's own error is the one to raise
            log.warning("could not release a batch: %s", failure)
