"""Finds what is wrong with a history. It talks to nothing, and knows nothing of the library."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from scripts.chaos_run.history import (
    DAMAGE,
    DAMAGED,
    INTERRUPTED,
    LAUNCHES,
    OK,
    REFUSED,
    SERVICE,
    UNKNOWN,
    Call,
    History,
)
from scripts.chaos_run.launch_checker import check_launches
from scripts.chaos_run.service_checker import check_calls

REJOINED = "rejoined as a new member"
WEIGHTS = ("weights", "deltas")
ROLLED_BACK = "has lost recent writes"


class Finding(NamedTuple):
    kind: str
    where: str
    detail: str


class Stream:
    """The calls on one object, or on one stage of a table, sorted by identity."""

    def __init__(self, name: str, calls: Iterable[Call]) -> None:
        self.name = name
        self.calls: dict[str, list[Call]] = defaultdict(list)
        for call in calls:
            self.calls[call.op].append(call)
        self.sums: dict[int, int] = {}
        self.confirmed: set[int] = set()
        self.doubtful: set[int] = set()
        for write in self.calls["write"]:
            self.sums.update(zip(write.ids, write.sums, strict=True))
            stored = len(write.ids) if write.outcome == OK else write.stored
            self.confirmed.update(write.ids[:stored])
            if write.outcome == UNKNOWN:
                self.doubtful.update(write.ids[stored:])
        self.reads = [read for read in self.calls["read"] if read.outcome == OK]
        self.seen = {each for read in self.reads for each in read.ids}
        self.written_keys = {
            each: key
            for write in self.calls["write"]
            for each, key in zip(write.ids, write.keys, strict=False)
            if each in self.confirmed
        }

    def found(self, kind: str, ids: Iterable[Any], what: str) -> Iterator[Finding]:
        if listed := sorted(ids):
            yield Finding(kind, self.name, f"{len(listed)} {what}, such as {listed[:5]}")


def check(history: History) -> list[Finding]:
    findings = list(_whole_run(history))
    for stream in streams_of(history):
        if stream.name == LAUNCHES:
            findings += _launches(stream)
            continue
        if stream.name == SERVICE:
            calls = [*itertools.chain(*stream.calls.values())]
            for finding in check_calls(calls, history.stats.get(SERVICE)):
                findings += stream.found(*finding)
            continue
        findings += _integrity(stream)
        unseen = 0
        damaged = set(_damaged_labels(history) if stream.name == "deltas" else ())
        if stream.name in WEIGHTS:
            findings += _weights(stream, damaged)
        elif stream.name == "replay":
            unseen = _most_drawn_unseen(stream, history)
            findings += _samples(stream, unseen)
        elif stream.name != "trajectories":  # which are sampled at random, and evicted
            findings += _deliveries(stream)
        findings += _counters(stream, history.stats.get(stream.name), unseen, len(damaged))
    return findings


def streams_of(history: History) -> Iterator[Stream]:
    for name in sorted({call.stream for call in history.calls} | history.stats.keys()):
        yield Stream(name, (call for call in history.calls if call.stream == name))


def _damaged_labels(history: History) -> list[int]:
    return [int(note.text) for note in history.notes if note.level == DAMAGED]


def _whole_run(history: History) -> Iterator[Finding]:
    if not any(history.faults.values()):
        yield Finding("idle", "run", "no fault has landed")
    for hang in history.hangs:
        yield Finding("hang", "run", hang)
    if history.leftovers:
        shown = f"{len(history.leftovers)}, such as {history.leftovers[:5]}"
        yield Finding("left over", "run", shown)
    if (found := len(_damaged_labels(history))) > (done := history.faults.get(DAMAGE, 0)):
        yield Finding("corrupt", "deltas", f"{found} reads met damage, where faults explain {done}")
    for note in history.notes:
        if note.level not in ("WARNING", DAMAGED) or ROLLED_BACK in note.text:
            yield Finding("error", note.client, note.text)


def _launches(stream: Stream) -> Iterator[Finding]:
    if not any(begin.outcome == OK for begin in stream.calls["begin"]):
        yield Finding("idle", stream.name, "no launch has begun")
    for finding in check_launches(stream.calls):
        yield from stream.found(*finding)


def _integrity(stream: Stream) -> Iterator[Finding]:
    """Whatever is read was written, has the same bytes, and has one key that is its alone."""
    if not stream.confirmed:
        yield Finding("idle", stream.name, "no write was confirmed")
    unexpected = stream.seen - stream.confirmed - stream.doubtful
    yield from stream.found("unexpected", unexpected, "items read but refused or never written")
    corrupt, copied, shared = set(), set(), set()
    key_of, id_of = dict(stream.written_keys), dict[int, int]()
    for read in stream.reads:
        for each, checksum, key in zip(read.ids, read.sums, read.keys, strict=True):
            if stream.sums.get(each, checksum) != checksum:
                corrupt.add(each)
            if key_of.setdefault(each, key) != key:
                copied.add(each)
            if id_of.setdefault(key, each) != each:
                shared.add(key)
    yield from stream.found("corrupt", corrupt, "items read with another checksum")
    yield from stream.found("duplicated", copied, "items under more than one key")
    yield from stream.found("corrupt", shared, "keys read as more than one item")


def _deliveries(stream: Stream) -> Iterator[Finding]:
    late = {key for call in stream.calls["late write"] if call.outcome == OK for key in call.keys}
    yield from stream.found("late write", late, "rows written by a reader that had lost them")
    acks = stream.calls["ack"]
    certain = Counter(each for ack in acks if ack.outcome == OK for each in ack.ids)
    twice = (each for each, times in certain.items() if times > 1)
    yield from stream.found("acknowledged twice", twice, "items")
    done_at = {each: ack.ended for ack in acks if ack.outcome == OK for each in ack.ids}
    returned = {
        each
        for read in stream.reads
        for each in read.ids
        if done_at.get(each, read.started) < read.started
    }
    yield from stream.found("duplicated", returned, "items delivered after their acknowledgement")
    settled = {each for ack in acks if ack.outcome != REFUSED for each in ack.ids}
    lost = (stream.confirmed | stream.seen) - settled
    if stream.name == "requested":  # two workers may play one number, and the first to store wins
        numbers = {
            key
            for read in stream.reads
            for each, key in zip(read.ids, read.keys, strict=True)
            if each in settled
        }
        lost = {each for each in lost if stream.written_keys.get(each) not in numbers}
    yield from stream.found("lost", lost, "items stored but never acknowledged")


def _most_drawn_unseen(stream: Stream, history: History) -> int:
    """A draw is a use, so a sampler that is killed, cut off or silent may take one sample along.

    A sample that a signal has interrupted must have consumed nothing, so it explains no loss.
    """
    samples = stream.calls["read"]
    cut_off = (s for s in samples if s.outcome == UNKNOWN and s.error != INTERRUPTED)
    size_of = {sample.client: sample.asked for sample in sorted(samples, key=lambda s: s.asked)}
    rejoins = Counter(note.client for note in history.notes if REJOINED in note.text)
    silences = rejoins | Counter(history.pauses)  # A pause that ends in a rejoin counts once.
    return sum(sample.asked for sample in cut_off) + sum(
        size_of.get(client, 0) for client in silences.elements()
    )


def _samples(stream: Stream, most_unseen: int) -> Iterator[Finding]:
    """The buffer has max_uses=1."""
    uses = Counter(each for read in stream.reads for each in read.ids)
    twice = (each for each, times in uses.items() if times > 1)
    yield from stream.found("duplicated", twice, "items sampled past max_uses")
    if len(unseen := stream.confirmed - stream.seen) > most_unseen:
        what = f"items never sampled, where faults explain {most_unseen}"
        yield from stream.found("lost", unseen, what)


def _weights(stream: Stream, damaged: set[int]) -> Iterator[Finding]:
    """A damaged version is dropped, so an older one may be read after it."""
    mixed = {read.ids[0] for read in stream.reads if set(read.parts) != set(read.ids)}
    yield from stream.found("mixed weights", mixed, "reads with layers of several versions")
    published = sorted((w.ended, w.keys[0]) for w in stream.calls["write"] if w.outcome == OK)
    times = [ended for ended, _ in published]
    intact = (0 if label in damaged else label for _, label in published)
    newest = [0, *itertools.accumulate(intact, max)]
    behind = {
        read.keys[0]
        for read in stream.reads
        if read.keys[0] < newest[bisect.bisect_left(times, read.started)]
    }
    yield from stream.found("lost", behind, "versions read after a later one was confirmed")
    labels = Counter(label for _, label in published)
    reused = (label for label, uses in labels.items() if uses > 1)
    yield from stream.found("lost", reused, "labels given to more than one version")


def _counters(
    stream: Stream, stats: dict[str, Any] | None, unseen: int, damaged: int
) -> Iterator[Finding]:
    if stats is None:
        yield Finding("counters", stream.name, "there are none")
        return
    least = len(stream.confirmed | stream.seen)
    most = len(stream.confirmed | stream.doubtful)
    reason = {"requested": "dropped_duplicate", "trajectories": "dropped_overflow"}.get(stream.name)
    expected = stats[reason] if reason else 0
    if stream.name == "trajectories":
        expected += stats["dropped_discarded"]  # by the audit
    if damaged:
        expected += min(stats["dropped_corrupt"], damaged)
    rules = {
        f"produced is between {least} and {most}": least <= stats["produced"] <= most,
        "produced is consumed + dropped + items": stats["produced"]
        == stats["consumed"] + stats["dropped"] + stats["items"],
        "nothing is dropped": stats["dropped"] == expected,
    }
    if stream.name not in (*WEIGHTS, "trajectories"):
        seen = len(stream.seen)
        rules[f"consumed is the {seen} that were read"] = 0 <= stats["consumed"] - seen <= unseen
        rules["nothing is held"] = not (stats["items"] or stats["bytes"] or stats.get("in_flight"))
    counted = {name: value for name, value in stats.items() if value}
    for rule, holds in rules.items():
        if not holds:
            yield Finding("counters", stream.name, f"not true: {rule}; {counted}")
