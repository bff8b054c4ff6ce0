"""What a segment says about its GPU allocation, and who is using that."""

import fcntl
import os
import struct

from rl_transport._base.fork import reset_in_children
from rl_transport._server.locks import lock_range
from rl_transport._values.codec.frame import SECTION_ALIGNMENT

NOTE = struct.Struct("<64s64s")  # the IPC handle, and the GPU's UUID
# A slot of the segment holds this head, the frame's host section, and each GPU tensor's size.
# The head has the size of the host section, how many tensors there are, and whether a reader that
# has not started CUDA is to ask for the bytes another way.
SLOT_HEAD = struct.Struct("<QQ?47x")
# A slot is as large as the whole frame plus this. The 8 bytes are for the last tensor's size. The
# other sizes fit because each of their tensors adds more than 8 bytes to the frame's size.
SLOT_OVERHEAD = SLOT_HEAD.size + 8

# Lock offsets beyond those of any slot.
_OWNED = 2**60
_MAPPED = _OWNED + 1


def aligned(offset: int) -> int:
    """Where a GPU tensor starts, if what comes before it ends at `offset`."""
    return offset + -offset % SECTION_ALIGNMENT


class AllocationLocks:
    """Kernel locks that end with their process, even if it is killed or has forked children."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
        reset_in_children(self)

    def own(self) -> None:
        lock_range(self._descriptor, fcntl.F_OFD_SETLK, fcntl.F_WRLCK, _OWNED)

    @property
    def owner_lives(self) -> bool:
        found = lock_range(self._descriptor, fcntl.F_OFD_GETLK, fcntl.F_RDLCK, _OWNED)
        return found != fcntl.F_UNLCK

    def map(self) -> None:
        """Raises OSError if the owner is already freeing the memory."""
        lock_range(self._descriptor, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, _MAPPED)

    def outlast_readers(self, *, wait: bool) -> None:
        """Return once nobody maps the memory or ever will. Without `wait`, raise OSError."""
        command = fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK
        lock_range(self._descriptor, command, fcntl.F_WRLCK, _MAPPED)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    _after_fork = close
