"""Workloads of what tables have for agents: trimming, pacing, attempts and archives."""

import tempfile
from pathlib import Path

import rl_transport as rt
from scripts.benchmarks.long_calls.site import Site, check_stats, values, workload
from scripts.benchmarks.long_calls.tables import ONE_STAGE, TWO_STAGES, check, own_table, take


@workload
def table_trim_and_redo(site: Site) -> None:
    """Every other row is trimmed off, so that there are as many spans as there can be."""
    table, rows = own_table(site, site.size // 64 * 64, TWO_STAGES, group_size=64)
    for version in (0, 1):
        batch = take(table, "score", len(rows))
        check(batch, rows)
        kept = rows[version::2]
        table.write(kept, {"reward": values(kept)}, completes=batch, trim=True, version=version)
        trained = take(table, "train", len(rows), at_least=0, min_version=1, redo="score")
    check(trained, rows[1::2])
    trained.ack()
    check_stats(table, items=0, bytes=0, dropped_unused=len(rows))


@workload
def table_paced(site: Site) -> None:
    options = {"max_lag": 0, "per_version": site.size - 1, "lease_timeout": 3600}
    table, rows = own_table(site, site.size, TWO_STAGES, **options)
    batch = take(table, "score", len(rows), version=5)
    check(batch, rows[:-1])
    batch.renew()
    table.write(rows[:-1:2], {"reward": values(rows[:-1:2])})
    trainer = rt.Table(site.run, "table")
    take(trainer, "train", len(rows), at_least=0, version=5).release()
    assert not take(trainer, "train", 1, at_least=0, version=2, redo="score")
    check_stats(table, {"waiting:score": len(rows)}, reserved=0)


@workload
def table_attempts_used_up(site: Site) -> None:
    table, rows = own_table(site, site.size, ONE_STAGE, max_attempts=1)
    take(table, "train", len(rows)).release()
    check_stats(table, items=0, dropped_failed=len(rows))


@workload
def table_archive(site: Site) -> None:
    table, rows = own_table(site, site.size, ONE_STAGE)
    with tempfile.TemporaryDirectory() as directory:
        target = Path(directory, "rows.jsonl")
        assert rt.archive(table, target, stage="train", drain=True) == 0
        take(table, "train", len(rows) // 2).ack()
        table.drop(rows)
        assert rt.archive(table, target, stage="train", drain=True) == len(rows)
    check_stats(table, bytes=0, unarchived=0)
