"""Private memory that is used again once its last view has gone.

Touching fresh pages costs several times more than copying into them, and a trainer drops each
batch just before it reads the next one of the same size.
"""

import functools
import time
from collections import defaultdict, deque

import numpy as np
from numpy.typing import NDArray

from rl_transport._base.interrupts import unless_interrupt, when_collected

SMALLEST_POOLED = 32 * 2**10
MAX_IDLE_BYTES = 256 * 2**20
MAX_IDLE_SECONDS = 10.0

# No lock guards these: a block comes back inside whichever thread drops it, at any moment.
_idle: defaultdict[int, deque[tuple[float, NDArray[np.uint8]]]] = defaultdict(deque)
_returned: deque[NDArray[np.uint8]] = deque()


def size_class(size: int) -> int:
    """`size` rounded up by at most an eighth, so that similar sizes share their memory."""
    unit = max(64, 1 << max(0, size.bit_length() - 4))
    return size + -size % unit


def allocate(size: int) -> NDArray[np.uint8]:
    if not SMALLEST_POOLED <= size <= MAX_IDLE_BYTES:
        return np.empty(size, np.uint8)
    _sort_returned()
    capacity = size_class(size)
    try:
        _, block = _idle[capacity].pop()
    except unless_interrupt(IndexError):
        block = np.empty(capacity, np.uint8)
    # The memoryview in between makes every later view depend on `lent`, not on `block`.
    lent = np.frombuffer(block.data, np.uint8, size)
    when_collected(lent, functools.partial(_returned.append, block))
    return lent


def copy_of(source: NDArray[np.uint8] | memoryview) -> NDArray[np.uint8]:
    if len(source) < SMALLEST_POOLED:
        return np.array(source)
    target = allocate(len(source))
    target[:] = source
    return target


def _sort_returned() -> None:
    if not _returned:
        return
    idle = sum(capacity * len(blocks) for capacity, blocks in list(_idle.items()))
    now = time.monotonic()
    try:
        while _returned:
            block = _returned.popleft()
            if (idle := idle + len(block)) <= MAX_IDLE_BYTES:
                _idle[len(block)].append((now, block))
    except unless_interrupt(IndexError):  # another thread has taken the last
        return


def trim() -> None:
    """Return the blocks that nobody has needed for a while to the system."""
    _sort_returned()
    cutoff = time.monotonic() - MAX_IDLE_SECONDS
    for blocks in list(_idle.values()):
        try:
            while blocks[0][0] < cutoff:
                blocks.popleft()
        except unless_interrupt(IndexError):
            continue
