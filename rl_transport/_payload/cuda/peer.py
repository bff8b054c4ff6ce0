"""A slot on a GPU that this process does not have, from which it copies only what it asks for."""

from collections.abc import Callable
from typing import Any

from rl_transport._base.errors import Unplaced
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._payload.cuda import driver
from rl_transport._values.codec.blame import blame_reader


class PeerSection:
    """Sliced like a `GpuSection`, but each slice is a new copy on `device`.

    A slice is None once the writer has ended. Whoever makes this pins the slot for as long as it
    lives, and `writer_lives` keeps the memory mapped.
    """

    def __init__(self, device: Any, address: int, size: int, writer_lives: Callable[[], bool]):
        self.device, self._address, self._size = device, address, size
        self._writer_lives = writer_lives

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> Any:
        start, stop, _ = span.indices(self._size)
        if not self._writer_lives():
            return None
        try:
            (copy,) = driver.copy_out(self.device, [(self._address + start, stop - start)])
        except unless_interrupt(Exception) as error:
            if self._writer_lives():
                blame_reader(error, "cannot read GPU memory: CUDA", Unplaced)
            return None
        return copy if self._writer_lives() else None
