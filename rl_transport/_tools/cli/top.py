"""The command that shows what is happening, live."""

import itertools
import math
import time
from collections import deque
from collections.abc import Iterator, Sequence

import click
from rich.console import Console, ConsoleOptions
from rich.live import Live
from rich.text import Text

import rl_transport as rt
from rl_transport._base.text import per_second
from rl_transport._run.conditions import Data
from rl_transport._run.object_status import ObjectStatus, Row, objects_in
from rl_transport._tools.cli import common, report

_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.:-=+*#"
_LONGEST_SPARKLINE = 30
_RATE_SAMPLES = 3


class _Rates:
    """How fast one object's items have been coming and going."""

    def __init__(self) -> None:
        self._last: tuple[float, int, int] | None = None
        self._history: deque[tuple[float, float]] = deque(maxlen=_LONGEST_SPARKLINE)

    def add(self, now: float, each: ObjectStatus) -> None:
        came, went = each.stats["produced"], each.stats.get(each.outflow, 0)
        if self._last is not None:  # counters go back when a run is deleted and starts again
            then, came_before, went_before = self._last
            changes = max(0, came - came_before), max(0, went - went_before)
            self._history.append((changes[0] / (now - then), changes[1] / (now - then)))
        self._last = now, came, went

    def cells(self, length: int, bars: str) -> Row:
        cells = {}
        for side, title in enumerate(("IN", "OUT")):
            rates = [pair[side] for pair in self._history]
            recent = rates[-_RATE_SAMPLES:]
            rate = sum(recent) / max(1, len(recent))
            cells[f"{title}/S"] = per_second(rate) if rates else "-"
            cells[title] = _sparkline(rates[-length:], bars).rjust(length)
        return cells


def _sparkline(rates: Sequence[float], bars: str) -> str:
    """The lowest bar stands for nothing at all."""
    highest = max(rates, default=0) or 1
    return "".join(bars[math.ceil(rate / highest * (len(bars) - 1))] for rate in rates)


class _Screen:
    """What `top` shows. It is laid out whenever it is drawn, to follow the terminal's size."""

    def __init__(self, observer: rt.Observer, run_name: str | None) -> None:
        self._observer, self._run_name = observer, run_name
        self._rates: dict[tuple[str, str, str], _Rates] = {}
        self._statuses: list[Data] = []
        self._outage = ""

    def update(self, *, patient: bool) -> None:
        try:
            self._statuses, self._outage = common.statuses(self._observer, self._run_name), ""
        except rt.Unavailable as error:
            if not patient:
                raise
            self._outage = common.plain(str(error))
            return
        now, earlier, self._rates = time.monotonic(), self._rates, {}
        for status in self._statuses:
            for each in objects_in(status):
                key = status["run"], each.kind, each.name
                self._rates[key] = earlier.get(key) or _Rates()
                self._rates[key].add(now, each)
        self._statuses.sort(key=lambda s: all(m["condition"] != "alive" for m in s["members"]))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        lines = list(self._lines(console, options))
        if console.is_interactive and len(lines) > (height := console.height):
            lines[height - 1 :] = [Text(f"... {len(lines) - height + 1} more lines", style="dim")]
        for line in lines:
            line.truncate(options.max_width, overflow="ellipsis")
            yield line

    def _lines(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        width = options.max_width
        if self._outage:
            yield from Text(self._outage, style="bold red").wrap(console, width)
        if not self._statuses:
            yield Text("Waiting for a run." if self._run_name is None else "Waiting for the run.")
        for position, status in enumerate(self._statuses):
            if position:
                yield Text()
            title, diagnosis = report.heading(status)
            yield title
            yield from diagnosis.wrap(console, width)
            for block in (
                self._object_lines(status, options),
                report.member_lines(status, width, worst_first=True),
            ):
                yield from [Text(), *block] if block else ()

    def _object_lines(self, status: Data, options: ConsoleOptions) -> list[Text]:
        length = min(_LONGEST_SPARKLINE, max(6, options.max_width // 10))
        bars = _ASCII_BARS if options.ascii_only else _BARS

        def rates(each: ObjectStatus) -> Row:
            return self._rates[status["run"], each.kind, each.name].cells(length, bars)

        return report.object_lines(status, options.max_width, rates)


@click.command("top")
@common.url_option()
@common.any_run_option
@click.option(
    "--interval",
    type=float,
    default=1.0,
    show_default=True,
    metavar="SECONDS",
    help="The time between updates.",
)
@click.option("--count", type=click.IntRange(1), metavar="N", help="End after this many updates.")
def run_top(url: str | None, run_name: str | None, interval: float, count: int | None) -> None:
    """Show status live, with rates and their recent history. Ctrl-C ends it.

    It waits for a run that is not there yet, and for a server that goes away. Without a terminal,
    it prints each update below the last.
    """
    if not 0.05 <= interval <= 3600:
        raise common.Mistake("--interval must be between 0.05 and 3600 seconds")
    console = Console()
    with common.observing(url) as observer:
        screen = _Screen(observer, run_name)
        screen.update(patient=False)

        def updates() -> Iterator[None]:
            yield
            for _ in itertools.count() if count is None else range(count - 1):
                time.sleep(interval)
                screen.update(patient=True)
                yield

        if not console.is_interactive:
            for _ in updates():
                console.print(screen, "")
            return
        with Live(screen, console=console, screen=True, auto_refresh=False) as live:
            for _ in updates():
                live.refresh()
        console.print(screen)
