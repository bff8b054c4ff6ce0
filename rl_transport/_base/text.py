"""Wording shared by errors, logs and the command line."""

import logging
import re
from collections.abc import Sequence

_PLAIN_NAME = re.compile(r"[\w.\-/]+")
log = logging.getLogger("rl_transport")


def shown(name: str) -> str:
    """A user's name for something, quoted unless it is a plain word."""
    return name if _PLAIN_NAME.fullmatch(name) else repr(name)


def printable(message: str) -> str:
    """Text from another process, with nothing left in it that a terminal would act on."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in message)


def amount(size: float) -> str:
    """Bytes in the unit that a person would have chosen: 149 MB, 2 GiB."""
    for power, prefix in ((4, "T"), (3, "G"), (2, "M"), (1, "K")):
        if size >= 1000**power:
            if size % 1024**power == 0 and size % 1000**power:
                return f"{size // 1024**power:.0f} {prefix}iB"
            return f"{float(f'{size / 1000**power:.3g}'):g} {prefix}B"
    return f"{size:.0f} B"


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds >= 10 else f"{round(seconds, 1):g} s"


def short_duration(seconds: float) -> str:
    """For times that may be far below a second."""
    return duration(seconds) if seconds >= 1 else f"{float(f'{seconds * 1000:.2g}'):g} ms"


def per_second(rate: float) -> str:
    return f"{rate:,.{0 if rate >= 100 else 1}f}"


def spans(numbers: Sequence[int]) -> list[list[int]]:
    """Each run of consecutive numbers as its first and last."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return runs


def listing(numbers: Sequence[int], most: int = 12) -> str:
    """Numbers for a message: "9, 13, 17", with long runs as "20-99" and a long tail cut."""
    runs = spans(numbers)
    words = [
        f"{low}-{high}" if high - low >= most else ", ".join(map(str, range(low, high + 1)))
        for low, high in runs[:most]
    ]
    rest = sum(high - low + 1 for low, high in runs[most:])
    return ", ".join(words) + (f" and {rest} more" if rest else "")
