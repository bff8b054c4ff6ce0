"""Going through the episodes in order, a batch at a time."""

import bisect
import functools
from collections.abc import Iterator

from rl_transport._base.errors import Finished, Gone
from rl_transport._base.operations import limit_time, operation
from rl_transport._base.text import listing, log
from rl_transport._objects.episodes.fetching import Fetching, Order, Restarted
from rl_transport._payload.reader import Reading
from rl_transport._values.items import Batch


@operation
def batches(
    fetching: Fetching, size: int, span: int, how: Reading, timeout: float | None
) -> Iterator[Batch]:
    start, round_ = 0, b""
    upcoming: list[int] = []
    released: list[list[int]] = []
    draining = False
    limit_time(timeout)
    while True:
        if len(upcoming) < span and not draining:
            now, upcoming = fetching.unfreed(start, max(span, 4096))
            if round_ and now != round_:
                start, round_, upcoming, released = 0, now, [], []
                continue
            round_ = now
        again = bool(released)
        numbers = released.pop(0) if again else upcoming[:size]
        if not numbers:
            return
        give_back = functools.partial(released.append, numbers)
        ahead = () if draining else upcoming[size:span]
        least = 0 if draining else len(numbers)
        order = Order(numbers, least, ahead=ahead, round=round_, on_release=give_back, evenly=True)
        try:
            batch = fetching.fetch(order, how)
        except Restarted:
            start, round_, upcoming, released, draining = 0, b"", [], [], False
        except Gone:  # freed by someone else since the list was made
            upcoming = fetching.stored_from(start) if draining else []
            if again and (others := [number for number in numbers if number != order.gone]):
                released.insert(0, others)
        except Finished:
            fetching.give_up(order.numbers)
            upcoming, draining = fetching.stored_from(start), True
        else:
            if not order.numbers:  # too few are left for the ranks to share
                log.info("%s: episodes %s stay stored", fetching.title, listing(numbers))
                return
            if not again:  # with ranks, these are the numbers that they have agreed on
                start = order.numbers[-1] + 1
                upcoming = upcoming[bisect.bisect_left(upcoming, start) :]
            if batch:
                yield batch
            del batch  # its memory can serve the next one
            limit_time(timeout)
