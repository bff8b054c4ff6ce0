"""Saving a TrajectoryBuffer of real Atari steps to Parquet and restoring it: time and memory."""

import argparse
import itertools
import os
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import xxhash

import rl_transport as rt
from rl_transport._objects.trajectories.snapshots import Scan
from scripts.benchmarks.atari import played
from scripts.benchmarks.harness import answer, child, clean_slate, redis_server, resident_bytes

PATIENCE_SECONDS = 1800


def fill(buffer: rt.TrajectoryBuffer, game: str, steps: int, distinct: int) -> None:
    """Episodes are repeated to save time. They lie too far apart for zstd to gain from that."""
    writer, chance = buffer.writer(), np.random.default_rng(0)
    for episode, last, terminated in itertools.cycle(played(game, min(steps, distinct))):
        count = min(steps, len(episode["obs"]))
        part = {name: column[:count] for name, column in episode.items()}
        writer.extend(part, priorities=chance.random(count))
        writer.end({"obs": last}, terminated=terminated)
        if not (steps := steps - count):
            break
    buffer.flush()


def digest(buffer: rt.TrajectoryBuffer) -> list[int]:
    """Of each column and of the priorities, however the steps are cut into chunks."""
    hashes = [xxhash.xxh3_64() for _ in range(4)]
    for stretch in Scan(buffer).stretches():
        columns = [*stretch.columns, stretch.priorities[: stretch.steps]]
        for summary, column in zip(hashes, columns, strict=True):
            summary.update(column.tobytes())
    return [summary.intdigest() for summary in hashes]


def transfer(parent: Connection, url: str, name: str, path: Path) -> None:
    with rt.connect(url) as run:
        buffer, before = rt.TrajectoryBuffer(run, name), resident_bytes("VmRSS")
        started = time.perf_counter()
        count = rt.archive(buffer, path) if name == "saved" else rt.load(path, buffer)
        parent.send((count, time.perf_counter() - started, before, resident_bytes("VmHWM")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="Pong", help="such as MsPacman")
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--distinct", type=int, default=20_000, help="steps that are played")
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary one")
    options = parser.parse_args()
    with (
        redis_server() as url,
        clean_slate(url),
        tempfile.TemporaryDirectory(dir=options.folder) as folder,
        rt.connect(url) as run,
    ):
        path = Path(folder, "snapshot.parquet")
        saved = rt.TrajectoryBuffer(run, "saved", max_steps=options.steps, sampler="prioritized")
        fill(saved, options.game, options.steps, options.distinct)
        for verb, name in [("save", "saved"), ("restore", "restored")]:
            with child(transfer, url, name, path) as process:
                count, seconds, before, peak = answer(process, PATIENCE_SECONDS)
            print(
                f"{verb:<8} {count:,} steps of {options.game} in {seconds:.1f} s; the process "
                f"grew from {before / 1e6:.0f} MB to at most {peak / 1e6:.0f} MB",
                flush=True,
            )
        in_redis, in_file = saved.stats()["bytes"], os.path.getsize(path)
        print(f"{in_redis / 1e6:.1f} MB in Redis, {in_file / 1e6:.1f} MB in the file")
        if digest(saved) != digest(rt.TrajectoryBuffer(run, "restored")):
            raise AssertionError("the steps came back changed")


if __name__ == "__main__":
    main()
