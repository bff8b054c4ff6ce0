"""Workloads of queues. An item's value is `value(key)` unless a workload says otherwise."""

import contextlib
from decimal import Decimal
from typing import Any

import rl_transport as rt
from scripts.benchmarks.long_calls.site import (
    HELD,
    PATIENCE,
    PER_VERSION,
    Site,
    bulky_values,
    by_version,
    check,
    check_stats,
    pieces,
    raises,
    scatter,
    value,
    values,
    version_of,
    without_warnings,
    workload,
)


def stored_queue(site: Site) -> tuple[rt.Queue, range]:
    """The large queue, filled up again, and its keys. Workloads free only its oldest items."""
    queue = rt.Queue(site.stored_run, "queue")
    stats = queue.stats()
    first = stats["produced"] - stats["items"] + 1
    for version, keys in by_version(range(stats["produced"] + 1, first + site.stored)):
        queue.put_many(values(keys), version=version)
    return queue, range(first, first + site.stored)


def own_queue(site: Site, count: int, **options: Any) -> tuple[rt.Queue, range]:
    queue, keys = rt.Queue(site.run, "queue", **options), range(1, count + 1)
    for piece in pieces(keys, site.size):
        queue.put_many(values(piece))
    return queue, keys


def get(queue: rt.Queue, count: int, **options: Any) -> rt.Batch:
    return queue.get(count, timeout=PATIENCE, **options)


def consume(queue: rt.Queue, keys: range, attempt: int | None = None, **options: Any) -> None:
    with get(queue, len(keys), **options) as batch:
        check(batch, keys, attempt)


@workload
def queue_get_release_ack(site: Site) -> None:
    queue, keys = stored_queue(site)
    first = get(queue, site.size)
    check(first, keys[: site.size])
    check_stats(queue, in_flight=site.size, depth=site.stored - site.size)
    first.release()
    get(queue, site.size).put_back()
    with get(queue, site.size) as batch:
        check(batch, first.keys)
        assert [item.attempt for item in batch] == [item.attempt + 1 for item in first]
    check_stats(queue, in_flight=0, items=site.stored - site.size)


@workload
def queue_gets_all_or_nothing(site: Site) -> None:
    queue, keys = own_queue(site, site.size - 1)
    with raises(rt.Timeout):
        queue.get(site.size, timeout=0.05)
    check_stats(queue, in_flight=0, depth=len(keys))
    with queue.producer():
        queue.put(value(site.size))
    consume(queue, range(1, site.size + 1), attempt=1)
    with raises(rt.Finished):
        get(queue, site.size)


@workload
def queue_close_with_many_leases(site: Site) -> None:
    queue, keys = own_queue(site, site.many)
    with rt.Queue(site.run, "queue") as reader:
        held = [get(reader, 1) for _ in keys]
        check_stats(queue, in_flight=len(held))
    queue.finish()
    check(get(queue, site.size), keys, attempt=2)


@workload
def queue_clear_with_many_leases(site: Site) -> None:
    queue, keys = own_queue(site, site.many, groups=["default", "spare"])
    held = [get(queue, 1) for _ in keys]
    queue.remove_group("spare")
    check_stats(queue, in_flight=len(keys))
    queue.clear()
    check_stats(queue, in_flight=0, items=0, dropped_discarded=len(keys))
    with raises(rt.LeaseLost):
        held[-1].ack()


def hold_items(run: rt.Run, count: int) -> None:
    queue = rt.Queue(run, "queue")
    HELD.extend([queue, get(queue, count)])


@workload
def queue_reader_dies(site: Site) -> None:
    queue, keys = own_queue(site, site.size, max_attempts=None)
    with site.process(hold_items, site.size):
        pass
    with get(queue, site.size) as batch:
        check(batch, keys)
        assert min(item.attempt for item in batch) > 1
    check_stats(queue, in_flight=0, consumed=site.size)


@workload
def queue_resume(site: Site) -> None:
    """A trainer gets through all that is stored, and goes back to a checkpoint from half way."""
    queue, keys = stored_queue(site)
    covered, beyond = keys[: len(keys) // 2], keys[len(keys) // 2 :]
    trainer = rt.Queue(site.stored_run, "queue", reader="trainer")
    for piece in pieces(covered, 1000):
        consume(trainer, piece)
    state = trainer.state_dict()
    for piece in pieces(beyond, 1000):
        consume(trainer, piece)
    trainer = rt.Queue(site.stored_run, "queue", reader="trainer")
    trainer.load_state_dict(state)
    check_stats(queue, items=len(beyond), depth=len(beyond), kept_bytes=0)
    consume(queue, beyond[:1000])


@workload
def queue_relaunch_and_commit(site: Site) -> None:
    queue, keys = own_queue(site, site.size)
    trainer = rt.Queue(site.run, "queue", reader="trainer")
    early = trainer.state_dict()
    consume(trainer, keys)
    trainer = rt.Queue(site.run, "queue", reader="trainer")
    consume(trainer, keys, attempt=1)
    trainer.commit(trainer.state_dict())
    check_stats(queue, items=0, bytes=0, consumed=site.size)
    with raises(rt.Gone):
        trainer.load_state_dict(early)


@workload
def queue_min_version(site: Site) -> None:
    queue, keys = stored_queue(site)
    oldest_kept = version_of(keys[site.size * 3 // 4])
    first, before = oldest_kept * PER_VERSION, queue.stats()["dropped_stale"]
    consume(queue, range(first, first + 10), min_version=oldest_kept)
    check_stats(queue, dropped_stale=before + first - keys[0])
    assert queue.recent_drops()[0]["reason"] == "stale"
    queue, keys = stored_queue(site)
    consume(queue, keys[: site.size], min_version=oldest_kept)


@workload
def queue_paced_get(site: Site) -> None:
    """Versions arrive out of order, while a rollout of the oldest one is still being played."""
    lag = 20
    queue = rt.Queue(site.run, "queue", max_lag=lag, per_version=site.size)
    with queue.reserve(version=0, timeout=PATIENCE):
        for piece in pieces(range(1, site.size + 1), 100):
            queue.put_many(values(piece), version=scatter(piece[0], lag))
        batch = get(queue, site.size, version=lag - 1)
        check(batch, sorted(range(1, site.size + 1), key=lambda key: _paced_version(key, lag)))
        batch.release()
    with get(queue, site.size, version=lag - 1) as again:
        check(again, batch.keys, attempt=2)
    check_stats(queue, items=0, reserved=0)


@workload
def queue_paced_get_of_scattered_items(site: Site) -> None:
    """The most urgent items lie far apart in a long backlog."""
    queue = rt.Queue(site.run, "queue", max_lag=1, per_version=site.stored)
    for piece in pieces(range(1, site.stored + 1), 250):
        queue.put_many(values(piece[:1]), version=0)
        queue.put_many(values(piece[1:]), version=1)
    urgent = range(1, site.stored + 1, 250)
    with get(queue, len(urgent), version=1) as batch:
        check(batch, list(urgent))


def _paced_version(key: int, lag: int) -> int:
    return scatter(key - (key - 1) % 100, lag)


@workload
def queue_close_with_many_reservations(site: Site) -> None:
    queue = rt.Queue(site.run, "queue", max_lag=1, per_version=site.many)
    with contextlib.ExitStack() as slots, rt.Queue(site.run, "queue") as worker:
        for _ in range(site.many):
            slots.enter_context(worker.reserve(version=0, timeout=PATIENCE))
        check_stats(queue, reserved=site.many)
        worker.close()
        check_stats(queue, reserved=0)


@workload
def queue_drop_oldest_while_a_group_holds_items(site: Site) -> None:
    groups = ["train", "archive"]
    options = {"groups": groups, "max_items": site.size, "when_full": "drop_oldest"}
    queue, keys = own_queue(site, site.size, **options)
    held = get(queue, min(site.size * 2 // 5, 4000), group="train")
    assert queue.put_many(values(range(site.size + 1, site.size + 6))) == 5
    check(get(queue, len(held), group="archive"), held.keys)
    consume(queue, keys[len(held) + 5 :][:10], group="train")
    check_stats(queue, items=site.size, dropped_overflow=5)


@workload
def queue_drop_oldest_in_many_groups(site: Site) -> None:
    """The number of items stays the same here, because each of them costs work in every group."""
    groups = [f"group {number}" for number in range(min(site.size // 400, 64))]
    queue, _ = own_queue(site, 500, groups=groups, max_items=500, when_full="drop_oldest")
    assert queue.put_many(values(range(501, 1001))) == 500
    for group in groups:
        consume(queue, range(501, 1001), group=group)
    check_stats(queue, items=0, consumed=500, dropped_overflow=500)


@workload
def queue_large_item_pushes_out_many(site: Site) -> None:
    queue, _ = own_queue(site, site.size, when_full="drop_oldest")
    stored = queue.stats()["bytes"]
    budget = stored + 512 * (site.size - 128)  # each item after the first 128 has bookkeeping
    queue.configure(max_bytes=budget)
    large = bytes((stored + 512 * site.size) * 86 // 100)
    pushed = queue.put(large, timeout=PATIENCE)
    assert site.size * 0.85 < pushed < site.size * 0.95, pushed
    assert queue.stats()["bytes"] <= budget
    for piece in pieces(range(pushed + 1, site.size + 1), 200):
        consume(queue, piece)
    assert get(queue, 1).values == [large]


@workload
def queue_lowered_limit(site: Site) -> None:
    queue, keys = stored_queue(site)
    excess, key = site.size * 3 // 4, keys.stop
    queue.configure(max_items=site.stored - excess, when_full="drop_oldest")
    assert queue.put(value(key), version=version_of(key), timeout=PATIENCE) == excess + 1
    consume(queue, keys[excess + 1 :][:10])
    queue.configure(max_items=None, when_full="wait")


@workload
def queue_dead_letters(site: Site) -> None:
    """A queue keeps 10,000 letters, so from that size on the oldest are given up."""
    queue, keys = own_queue(site, site.size + 100, max_attempts=1)
    for batch in [get(queue, 100), get(queue, site.size)]:
        batch.release()
    letters = keys[-10_000:]
    check_stats(queue, dead_letters=len(letters), items=0, depth=0)
    check(queue.dead_letters(limit=len(letters)), letters)
    check(queue.dead_letters(limit=3), letters[:3])
    queue.requeue(letters[::2])
    consume(queue, letters[::2], attempt=1)
    queue.discard()
    check_stats(queue, dead_letters=0, consumed=len(letters[::2]), dropped_dead_lettered=0)


@workload
def queue_dead_letters_lose_their_room(site: Site) -> None:
    queue, keys = own_queue(site, site.many + 1, max_attempts=1)
    get(queue, site.many).release()
    queue.configure(max_bytes=2000)
    get(queue, 1).release()
    left = queue.dead_letters()
    assert 0 < len(left) < 200, len(left)
    check(left, keys[-len(left) :])


@workload
def queue_add_and_remove_groups(site: Site) -> None:
    """A late group finds every item resting as a dead letter, and the first group then goes."""
    queue, keys = own_queue(site, min(site.size, 10_000), max_attempts=1)
    get(queue, len(keys)).release()
    consume(queue, keys, attempt=1, group="late")
    queue.remove_group("default")
    check_stats(queue, items=0, bytes=0, dead_letters=0, groups=1)


@workload
def queue_remove_group_that_holds_items(site: Site) -> None:
    queue, keys = stored_queue(site)
    held = get(queue, site.size, group="late")
    check(held, keys[: site.size], attempt=1)
    consume(queue, keys[: site.size])
    check_stats(queue, items=site.stored)
    queue.remove_group("late")
    check_stats(queue, items=site.stored - site.size, in_flight=0)


@workload
def queue_many_ranks(site: Site) -> None:
    """The first rank to read deals for all of them, so the others need not be there."""
    queue, keys = own_queue(site, site.size)
    each = site.size // site.ranks
    ends = [rt.Queue(site.run, "queue", rank=r, world_size=site.ranks) for r in (0, site.ranks - 1)]
    for reader in ends:
        check(get(reader, each), keys[reader.rank * each :][:each], attempt=1)
    check_stats(queue, in_flight=each * site.ranks)
    half = site.size // 2
    relaunched = [rt.Queue(site.run, "queue", rank=rank, world_size=2) for rank in range(2)]
    for reader in relaunched:
        consume(reader, keys[reader.rank * half :][:half])
    check_stats(queue, in_flight=0, consumed=2 * half)


@workload
def queue_in_shared_memory(site: Site) -> None:
    queue, keys = own_queue(site, site.size, via="shm")
    consume(queue, keys)
    queue.put_many(values(keys))
    check_stats(queue, via_shm=2 * site.size, items=site.size)
    queue.clear()
    check_stats(queue, items=0, bytes=0, dropped_discarded=site.size)


@workload
def queue_in_chunks(site: Site) -> None:
    queue = rt.Queue(site.run, "queue")
    sent = [b"%09d," % key * (850 + scatter(key, 100)) for key in range(site.many)]
    queue.put_many(sent)
    with get(queue, len(sent)) as batch:
        assert batch.values == sent
    check_stats(queue, via_redis=len(sent), items=0, bytes=0)


def put_in_shared_memory(run: rt.Run, count: int) -> None:
    with run:
        rt.Queue(run, "queue", via="shm").put_many(values(range(1, count + 1)))


@workload
def queue_lost_payloads(site: Site) -> None:
    with site.process(put_in_shared_memory, site.size, remote=True):
        pass
    queue = rt.Queue(site.run, "queue")
    with rt.Observer(site.url) as observer:
        assert observer.peek(site.run.name, "queue")["parts"][0]["structure"] is None
    queue.put(value(site.size + 1))
    with without_warnings():
        check(get(queue, site.size, at_least=1), [site.size + 1])
    check_stats(queue, dropped_lost=site.size)


def read_items(run: rt.Run, count: int) -> list[Any]:
    with rt.Queue(run, "queue") as queue, get(queue, count) as batch:
        return [(item.value, item.via) for item in batch]


@workload
def queue_moved_payloads(site: Site) -> None:
    """Each payload is moved by a script of its own, so a few of them are enough."""
    queue, keys = own_queue(site, 150, via="shm")
    with site.process(read_items, len(keys), remote=True) as seen:
        assert seen == [(value(key), "redis") for key in keys]
    check_stats(queue, consumed=len(keys))


@workload
def queue_large_inline_values(site: Site) -> None:
    queue, sent = rt.Queue(site.run, "queue", via="inline"), bulky_values(site.size)
    queue.put_many(sent)
    with get(queue, len(sent)) as batch:
        assert batch.values == sent
    check_stats(queue, via_inline=len(sent), items=0)


@workload
def queue_clear(site: Site) -> None:
    queue, keys = stored_queue(site)
    with rt.Observer(site.url) as observer:
        assert observer.peek(site.stored_run.name, "queue")["key"] == keys[0]
    held = get(queue, site.size)
    queue.clear()
    check_stats(queue, items=0, bytes=0, in_flight=0, depth=0)
    with raises(rt.LeaseLost):
        held.ack()


@workload
def queue_reader_that_can_decode_nothing(site: Site) -> None:
    with rt.connect(site.url, site.run.name, allow_pickle=True) as run:
        rt.Queue(run, "queue").put_many([Decimal(key) for key in range(site.size)])
    queue = rt.Queue(site.run, "queue")
    with raises(rt.CodecError):
        queue.get(site.size, timeout=PATIENCE)
    check_stats(queue, items=site.size, in_flight=0, dropped=0)
