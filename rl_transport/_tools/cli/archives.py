"""The commands that write archives and load them."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

import click

import rl_transport as rt
from rl_transport._tools.archive import tables
from rl_transport._tools.archive.trajectories import holds_steps
from rl_transport._tools.cli.common import Mistake, connect, run_option, url_option

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_HANDLES: dict[str, Any] = {
    "queue": rt.Queue,
    "replay": rt.ReplayBuffer,
    "trajectories": rt.TrajectoryBuffer,
}
_replay_option = click.option(
    "--replay", is_flag=True, help="NAME is a replay buffer or a trajectory buffer."
)


@contextlib.contextmanager
def _stoppable() -> Iterator[threading.Event]:
    """An event that the first signal sets. A second one acts as usual."""
    stop, received = threading.Event(), []
    previous = {number: signal.getsignal(number) for number in _SIGNALS}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def request(number: int, frame: object) -> None:
        restore()
        received.append(number)
        stop.set()

    for number in _SIGNALS:
        signal.signal(number, request)
    try:
        yield stop
    except rt.TransportError as error:
        if not received:
            raise
        click.echo(f"Error: {error}", err=True)
    except ValueError as error:
        raise Mistake(str(error)) from None
    except OSError as error:
        raise click.ClickException(str(error)) from None
    finally:
        restore()
    if received:
        sys.exit(128 + received[0])


def _not_a_url(context: click.Context, parameter: click.Parameter, name: str) -> str:
    if "://" in name:  # with the arguments swapped, a password would become a queue's name
        raise click.BadParameter("it is a URL; are the arguments in the wrong order?")
    return name


def _kinds_named(name: str, status: dict[str, Any]) -> set[str]:
    return {entry["kind"] for entry in status["objects"] if entry["name"] == name}


def _kind_to_archive(
    url: str | None, run_name: str, name: str, replay: bool, stage: str | None
) -> str:
    """Looks from outside, since joining would create a run whose name is mistyped."""
    noun = "replay buffer" if replay else "queue"
    try:
        with rt.Observer(url) as observer:
            status = observer.status(run_name)
    except (rt.Gone, ValueError) as error:
        raise Mistake(str(error)) from None
    kinds = _kinds_named(name, status)
    if stage is not None:
        if replay:
            raise Mistake("give either --stage, for a table, or --replay")
        if "table" not in kinds:
            raise Mistake(f"--stage is for tables, and run {run_name!r} has no table {name!r}")
        return "table"
    fitting = kinds & ({"replay", "trajectories"} if replay else {"queue"})
    if len(fitting) > 1:
        raise Mistake(f"two kinds of buffer are named {name!r}; save one with rt.archive in Python")
    if fitting:
        return fitting.pop()
    if kinds & _HANDLES.keys():
        raise Mistake(f"{name!r} is not a {noun}; {'leave out' if replay else 'add'} --replay")
    if "table" in kinds:
        raise Mistake(f"{name!r} is a table; add --stage, the stage whose rows are to be saved")
    if kinds:
        raise Mistake(f"{name!r} is no queue or buffer; its kind is {min(kinds)}")
    others = sorted({entry["name"] for entry in status["objects"] if entry["kind"] in _HANDLES})
    known = ", ".join(map(repr, others[:10])) + ", ..." * (len(others) > 10)
    raise Mistake(
        f"run {run_name!r} has no {noun} {name!r}. Its queues and buffers are: {known or 'none'}"
    )


def _kind_to_load(run: rt.Run, name: str, source: str, replay: bool) -> str:
    kind = "trajectories" if holds_steps(source) else "replay" if replay else "queue"
    kinds = _kinds_named(name, run.status()) & _HANDLES.keys()
    if kind in kinds or not kinds:
        return kind
    if kind == "trajectories":
        raise Mistake(f"the snapshot is of a trajectory buffer, which {name!r} is not")
    if kinds == {"trajectories"}:
        raise Mistake(f"{name!r} is a trajectory buffer, which loads only a snapshot of one")
    noun, advice = ("replay buffer", "leave out") if replay else ("queue", "add")
    raise Mistake(f"{name!r} is not a {noun}; {advice} --replay")


def _counted(count: int, kind: str) -> str:
    noun = {"trajectories": "step", "table": "row"}.get(kind, "item")
    return f"{count} {noun}{'s' * (count != 1)}"


@click.command("archive")
@click.argument("name", callback=_not_a_url)
@click.argument("target")
@url_option()
@run_option()
@_replay_option
@click.option(
    "--stage", metavar="STAGE", help="NAME is a table: save the rows that this stage consumes."
)
@click.option("--drain", is_flag=True, help="End when all that waits now is written.")
@click.option("--consume", is_flag=True, help="Free archived items even if no trainer has come.")
@click.option("--leave", is_flag=True, help="At the end, stop keeping items for this archive.")
@click.option(
    "--group",
    default="archive",
    show_default=True,
    metavar="NAME",
    help='Each archive of a queue needs its own, starting with "archive".',
)
def run_archive(
    name: str, url: str | None, run_name: str, replay: bool, leave: bool, group: str, **options: Any
) -> None:
    """Write the items of queue or table NAME to TARGET, until that finishes.

    TARGET is a .jsonl, .parquet or .sqlite path, or an SQLAlchemy URL. Started again after any kind
    of end, it goes on without writing an item twice. A buffer is saved as a snapshot.
    """
    kind = _kind_to_archive(url, run_name, name, replay, options["stage"])
    with connect(url, run_name) as run, _stoppable() as stop:
        source = _HANDLES.get(kind, rt.Table)(run, name)
        count = rt.archive(source, group=group, stop=stop, **options)
        click.echo(f"Archived {_counted(count, kind)}.")
        if leave and kind == "table":
            tables.leave(source, options["stage"])
        elif leave and not replay:
            source.remove_group(group)
        elif not replay and not source.stats()["finished"]:
            click.echo(
                f"The {kind} keeps new items for this archive, and can fill up. To end that, run "
                "it again with --drain --leave.",
                err=True,
            )


@click.command("load")
@click.argument("source")
@click.argument("name", callback=_not_a_url)
@url_option()
@run_option()
@_replay_option
@click.option(
    "--start", type=click.IntRange(1), default=1, metavar="N", help="Begin at this line or row."
)
@click.option("--skip-bad", is_flag=True, help="Report bad lines and load the others.")
@click.option("--from-run", metavar="NAME", help="Only the items that came from this run.")
@click.option("--from-name", metavar="NAME", help="Only those from this queue or replay buffer.")
@click.option("--encoding", metavar="NAME", help="Of the file, such as utf-16.  [default: UTF-8]")
@click.option("--timeout", type=float, metavar="SECONDS", help="The longest wait for room.")
@click.option("--finish", is_flag=True, help="Then tell readers that nothing more will come.")
@click.option("--allow-pickle", is_flag=True, help="Load pickles, which can run code in readers.")
def run_load(
    source: str,
    name: str,
    url: str | None,
    run_name: str,
    replay: bool,
    finish: bool,
    allow_pickle: bool,
    **options: Any,
) -> None:
    """Add the items of SOURCE to queue NAME.

    SOURCE is an archive, or any JSON Lines, .json, .csv, .tsv or .parquet file. Text may be
    gzipped (.gz). If it has a bad line, nothing is loaded. An empty buffer also takes a snapshot's
    settings.
    """
    with connect(url, run_name, allow_pickle=allow_pickle) as run, _stoppable() as stop:
        kind = _kind_to_load(run, name, source, replay)
        into = _HANDLES[kind](run, name)
        click.echo(f"Loaded {_counted(rt.load(source, into, stop=stop, **options), kind)}.")
        if finish:
            into.finish()
