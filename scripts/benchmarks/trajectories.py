"""A TrajectoryBuffer: its memory for real Atari steps, and its rates beside those of Reverb, cpprb
and TorchRL."""

import argparse
import functools
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import redis

import rl_transport as rt
from scripts.benchmarks import replay_peers
from scripts.benchmarks import trajectory_peers as peers
from scripts.benchmarks.atari import played
from scripts.benchmarks.elsewhere import Environment
from scripts.benchmarks.harness import (
    answer,
    child,
    clean_slate,
    in_turn,
    redis_server,
    report,
    resident_bytes,
)
from scripts.benchmarks.replay_peers import BATCH, EXPONENT, priorities, rate

EPISODE_STEPS = 1000
STEP_FIELDS = ("obs", "action", "reward")
REVERB_ITEMS = 25_600
"""Reverb is slow to fill, and a small table only favours it."""


@functools.cache
def episodes_of(game: str, steps: int) -> list[tuple[dict[str, Any], Any, bool]]:
    return list(played(game, steps))


def atari_buffer(run: rt.Run, game: str, steps: int, distinct: int) -> rt.TrajectoryBuffer:
    """Filled step by step. Episodes repeat, but too far apart for zstd to gain from that."""
    buffer = rt.TrajectoryBuffer(run, "atari", max_steps=steps)
    writer = buffer.writer()
    for episode, last, terminated in itertools.cycle(episodes_of(game, distinct)):
        for step in zip(*episode.values(), strict=True):
            writer.append(dict(zip(episode, step, strict=True)))
        writer.end({"obs": last}, terminated=terminated)
        if (steps := steps - len(episode["obs"])) <= 0:
            break
    buffer.flush()
    return buffer


def lockstep(game: str, steps: int, distinct: int, size: int) -> Iterator[tuple[Any, ...]]:
    """Vector steps, their two flags and `last`. Each environment is elsewhere in the episodes."""
    episodes, lasts, terminations = zip(*episodes_of(game, distinct), strict=True)
    columns = {name: np.concatenate([each[name] for each in episodes]) for name in STEP_FIELDS}
    lengths, frames = [len(each["obs"]) for each in episodes], np.stack(lasts)
    owners, at = np.repeat(np.arange(len(lengths)), lengths), np.arange(size) * sum(lengths) // size
    is_final = np.diff(owners, append=-1) != 0
    is_terminal = is_final & np.array(terminations)[owners]
    for _ in range(steps // size):
        last = frames[owners[at]] if is_final[at].any() else None
        yield (
            {name: rows[at] for name, rows in columns.items()},
            is_terminal[at],
            is_final[at],
            last,
        )
        at = (at + 1) % len(owners)


def through_single_writers(buffer: rt.TrajectoryBuffer, size: int, moments: Iterator[Any]) -> None:
    writers = [buffer.writer() for _ in range(size)]
    for steps, terminated, has_ended, last in moments:
        for env, writer in enumerate(writers):
            writer.append({name: rows[env] for name, rows in steps.items()})
            if has_ended[env]:
                writer.end({"obs": last[env]}, terminated=terminated[env])


def through_a_vector_writer(buffer: rt.TrajectoryBuffer, size: int, moments: Iterator[Any]) -> None:
    writer = buffer.vector_writer(size, autoreset="same_step")
    for steps, terminated, has_ended, last in moments:
        last = None if last is None else {"obs": last}
        writer.append(steps, terminated=terminated, truncated=has_ended, last=last)


def atari_batch(buffer: rt.TrajectoryBuffer) -> Any:
    shape = {"n_step": peers.N_STEP, "gamma": peers.GAMMA, "stack": peers.STACK}
    return buffer.transitions(peers.ATARI_BATCH, **shape).data


def learner(parent: Connection, url: str) -> None:
    with rt.connect(url) as run:
        buffer, started = rt.TrajectoryBuffer(run, "atari"), time.perf_counter()
        buffer.sync()
        seconds = time.perf_counter() - started
        for _ in range(100):
            atari_batch(buffer)
        parent.send((seconds, resident_bytes("VmHWM")))


def memory(url: str, options: argparse.Namespace) -> None:
    print(f"\n{'':<32}{'steps':>10}{'MB in Redis':>13}{'MB in a learner':>17}{'s to join':>11}")
    ways = {"single writers": through_single_writers, "in a vector": through_a_vector_writer}
    for game, size, way in itertools.product(options.games, options.environments, ways):
        with clean_slate(url), rt.connect(url) as run, redis.from_url(url) as client:
            with rt.TrajectoryBuffer(run, "atari", max_steps=options.steps) as buffer:
                ways[way](buffer, size, lockstep(game, options.steps, options.distinct, size))
                buffer.flush()
                steps = buffer.stats()["items"]
            in_redis = client.info("memory")["used_memory"]
            with child(learner, url) as process:
                seconds, in_learner = answer(process)
        sizes = f"{in_redis / 1e6:>13.0f}{in_learner / 1e6:>17.0f}"
        print(f"{f'{game}, {size} {way}':<32}{steps:>10,}{sizes}{seconds:>11.1f}", flush=True)


def control_buffer(run: rt.Run, sampler: str, steps: int) -> rt.TrajectoryBuffer:
    buffer = rt.TrajectoryBuffer(run, sampler, max_steps=steps, sampler=sampler, exponent=EXPONENT)
    writer, columns = buffer.writer(), peers.columns(steps)
    for start in range(0, steps, EPISODE_STEPS):
        episode = {name: columns[name][start : start + EPISODE_STEPS] for name in STEP_FIELDS}
        writer.extend(episode, priorities=priorities(len(episode["obs"])))
        writer.end({"obs": columns["next_obs"][start]}, terminated=False)
    buffer.flush()
    buffer.sync()
    return buffer


def compare(
    title: str,
    own: Callable[[], float],
    others: dict[str, tuple[Any, ...]],
    options: argparse.Namespace,
) -> None:
    """Each of `others` is an environment, a function to call there, and its first arguments."""
    turns: dict[str, Callable[[], float]] = {}
    for name, (environment, *call) in others.items():
        if environment.installed:
            turns[name] = functools.partial(environment.call, *call, options.seconds)
        else:
            print(f"Not measured: {name}. Run scripts/benchmark --install-peers.")
    rates = in_turn({**turns, "TrajectoryBuffer": own}, options.rounds)
    report(title, "items/s", rates, list(turns))


def rates(url: str, options: argparse.Namespace) -> None:
    seconds, steps = options.seconds, options.steps
    with (
        clean_slate(url),
        rt.connect(url) as run,
        Environment("reverb", [replay_peers.__name__, "reverb"]) as reverb,
        Environment("buffers") as in_process,
    ):
        with control_buffer(run, "prioritized", steps) as buffer:

            def learn() -> None:
                sample = buffer.transitions(BATCH)
                sample.importance(0.4)
                buffer.set_priorities(sample.keys, priorities())

            others: dict[str, tuple[Any, ...]] = {
                "Reverb's dataset": (reverb, replay_peers.reverb_samples, "dataset", REVERB_ITEMS),
                "cpprb": (in_process, peers.cpprb_samples, steps),
            }
            own = functools.partial(rate, learn, seconds, buffer.flush)
            compare(f"prioritized, {BATCH}, updated", own, others, options)

        with control_buffer(run, "uniform", steps) as buffer:
            others = {"TorchRL": (in_process, peers.torchrl_samples, steps)}
            own = functools.partial(rate, lambda: buffer.transitions(BATCH), seconds)
            compare(f"uniform, {BATCH}", own, others, options)

        with rt.TrajectoryBuffer(run, "appended", sampler="prioritized") as buffer:
            writer = buffer.writer()

            def append() -> None:
                pairs = zip(replay_peers.transitions(), priorities().tolist(), strict=True)
                for step, priority in pairs:
                    writer.append(step, priority=priority)

            others = {"Reverb's writer": (reverb, replay_peers.reverb_inserts, "writer")}
            own = functools.partial(rate, append, seconds, buffer.flush)
            compare("single steps, appended", own, others, options)


def frames(url: str, options: argparse.Namespace) -> None:
    for game in options.games:
        with (
            clean_slate(url),
            rt.connect(url) as run,
            Environment("reverb", [peers.__name__, "reverb"]) as reverb,
            tempfile.NamedTemporaryFile(suffix=".npy") as file,
        ):
            np.save(file.name, [episode for episode, *_ in episodes_of(game, options.distinct)])
            buffer = atari_buffer(run, game, options.distinct, options.distinct)
            draw = functools.partial(atari_batch, buffer)
            own = functools.partial(peers.atari_rate, draw, options.seconds)
            others = {"Reverb's dataset": (reverb, peers.reverb_atari, file.name)}
            compare(f"{game}, {peers.ATARI_BATCH} stacks, 3-step", own, others, options)


def main() -> None:
    parts = {"memory": memory, "rates": rates, "frames": frames}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--games", nargs="+", default=["Pong", "MsPacman"])
    parser.add_argument("--environments", nargs="+", type=int, default=[1, 16], help="for memory")
    parser.add_argument("--steps", type=int, default=1_000_000, help="stored")
    parser.add_argument("--distinct", type=int, default=20_000, help="Atari steps that are played")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5, help="of each rate")
    options = parser.parse_args()
    with redis_server() as url:
        for part in options.parts:
            parts[part](url, options)


if __name__ == "__main__":
    main()
