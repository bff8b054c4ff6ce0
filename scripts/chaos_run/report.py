"""The figures of a run, for the terminal."""

from collections import Counter
from collections.abc import Iterator, Mapping

from scripts.chaos_run.checker import REJOINED, Finding, Stream, streams_of
from scripts.chaos_run.history import LAUNCHES, OK, SERVICE, History

_MOST_FINDINGS = 30


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items()) or "none"


def _launches(stream: Stream) -> str:
    begun, published, loaded = (
        sum(call.outcome == OK for call in stream.calls[op]) for op in ("begin", "publish", "load")
    )
    taken = sum(len(take.ids) for take in stream.calls["take"])
    return (
        f"  {stream.name:<10}{begun:>10,} begun, with {published:,} publications, "
        f"{loaded:,} reads of them and {taken:,} rollouts taken"
    )


def _calls(stream: Stream) -> str:
    calls, forked = stream.calls["call"], stream.calls["forked call"]
    vias = sum((Counter(call.vias) for call in calls + forked), Counter[str]())
    return (
        f"  {stream.name:<10}{len(calls + forked):>10,} calls, {len(forked):,} of them in forked "
        f"children. Answered via {_listed(dict(sorted(vias.items())))}"
    )


def report(history: History, findings: list[Finding], seconds: float) -> Iterator[str]:
    yield f"{sum(history.faults.values()):,} faults in {seconds:.0f} s: {_listed(history.faults)}"
    total = 0
    for stream in streams_of(history):
        if stream.name == LAUNCHES:
            yield _launches(stream)
            continue
        if stream.name == SERVICE:
            yield _calls(stream)
            continue
        vias = sum((Counter(read.vias) for read in stream.reads), Counter[str]())
        yield (
            f"  {stream.name:<10}{len(stream.confirmed):>10,} confirmed, "
            f"{len(stream.confirmed - stream.seen):,} of them never read; "
            f"{len(stream.doubtful):,} in doubt"
            + (f". Read via {_listed(dict(sorted(vias.items())))}" if vias else "")
        )
        total += 0 if stream.name == "scores" else len(stream.confirmed)  # a row counts once
    yield f"{total:,} confirmed items"
    errors = Counter(call.error for call in history.calls if call.error)
    rejoined = sum(REJOINED in note.text for note in history.notes)
    yield f"Clients rejoined {rejoined} times, and met {_listed(dict(errors.most_common()))}"
    for finding in findings[:_MOST_FINDINGS]:
        yield f"{finding.kind.upper()} in {finding.where}: {finding.detail}"
    yield f"{len(findings)} findings" if findings else "Nothing found"
