"""A multi-turn agent learns to find a hidden number, with a tool that says "higher" or "lower".

    rl-transport launch \\
        --trainer "python agent.py trainer" \\
        --role feeder="python agent.py feeder" \\
        --role agent="python agent.py agent" \\
        --role generator="python agent.py generator" \\
        --role tools="python agent.py tools"

Hundreds of episodes run at once. Some tool calls hang, so groups vary in size, and some prompts
break the tool every time. The model is a table of the next token's logits by the last token, so
that NumPy can stand in for an inference engine and a training framework.

Any process may be killed, or the whole job. The same command resumes from the latest checkpoint,
and each prompt is still trained on once or dropped by name. The archive beside the checkpoint says
which. Each line that uses rl_transport ends in `# transport`.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import itertools
import json
import random
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import numpy as np

import rl_transport as rt
from rl_transport import aio

# An attempt that fails may have written every row. The trainer waits for "ended", which only the
# write that completes a group has.
STAGES = {
    "rollout": ["prompt"],
    "train": ["tokens", "is_generated", "log_probs", "reward", "ended"],
}

# The model's tokens are the guesses. The tool has two for each guess: "lower" and "higher".
NUMBERS = 8
START, FOUND = 3 * NUMBERS, 3 * NUMBERS + 1


@dataclass
class Options:
    checkpoints: str = "checkpoints/agent"  # training resumes from what it finds here
    prompts: int = 480
    group_size: int = 8  # episodes that are begun for each prompt
    turns: int = 4
    groups_per_step: int = 16
    max_lag: int = 2  # in versions
    hang_chance: float = 0.01  # of a tool call
    broken_every: int = 100  # the tool fails on every such prompt
    tool_timeout: float = 2.0
    lease_timeout: float = 60.0  # an agent loses a group that has had no result for this long
    max_attempts: int = 4
    micro_batch_tokens: int = 256
    learning_rate: float = 20.0
    clip: float = 0.2
    checkpoint_every: int = 5


def table_settings(options: Options) -> dict[str, Any]:
    return {
        "stages": STAGES,
        "group_size": options.group_size,
        "max_rows": 2 * (options.max_lag + 1) * options.groups_per_step * options.group_size,
        "max_lag": options.max_lag,
        "per_version": options.groups_per_step,
        "lease_timeout": {"rollout": options.lease_timeout},
        "max_attempts": options.max_attempts,
    }


def probabilities(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(odds / odds.sum(-1, keepdims=True))


# The feeder


def feed(run: rt.Run, options: Options) -> None:
    """It always starts from the first prompt. The table passes over those that are done."""
    table = rt.Table(run, "episodes", **table_settings(options))  # transport
    for index in range(options.prompts):
        is_broken = (index + 1) % options.broken_every == 0
        prompt = {"secret": None if is_broken else random.Random(index).randrange(NUMBERS)}
        table.add_groups([index], shared={"prompt": [prompt]})  # transport
    table.finish()  # transport


# The two services


def generate(run: rt.Run, options: Options) -> None:
    """Answers many conversations with one pass of the newest weights."""
    weights, rng = rt.Weights(run), np.random.default_rng()  # transport
    model = weights.latest()  # transport
    for requests in rt.Service(run, "generation").batches(256, linger=0.005):  # transport
        with requests:
            model = weights.poll() or model  # transport
            chances = probabilities(model.value["logits"][[each[-1] for each in requests.values]])
            tokens = rng.multinomial(1, chances).argmax(1)
            reply = {"token": tokens, "log_prob": np.log(chances[range(len(tokens)), tokens])}
            requests.reply_stacked(reply, version=model.version)  # transport


def serve_tools(run: rt.Run, options: Options) -> None:
    hanging = []
    for requests in rt.Service(run, "tools").batches(256):  # transport
        for request in requests:
            secret, guess = request.value["secret"], request.value["guess"]
            if random.random() < options.hang_chance:
                hanging.append(request)
            elif secret is None:
                request.fail(RuntimeError("this prompt breaks the tool"))  # transport
            else:
                token = FOUND if guess == secret else NUMBERS + 2 * guess + (secret > guess)
                request.reply(token)  # transport


# The agent


@dataclass
class Agent:
    options: Options
    table: Any
    generation: Any
    tools: Any

    def served_version(self) -> int:
        """`take` asks this before each try, since only newer weights let more groups begin."""
        return int(aio.unwrap(self.generation).call([START]).version)  # transport

    async def play_episode(self, row: rt.Item) -> bool:
        """Returns whether the episode has come to an end, and so has been written."""
        tokens, log_probs, newest = [START], [0.0], 0
        patience = self.options.tool_timeout
        while tokens[-1] != FOUND and len(tokens) < 2 * self.options.turns:
            reply = await self.generation.call(tokens, key=row.key)  # transport
            guess, newest = int(reply.value["token"]), max(newest, reply.version)
            question = {"guess": guess, **row.value["prompt"]}
            try:
                answer = await self.tools.call(question, timeout=patience)  # transport
            except (rt.Timeout, rt.WorkerFailed):
                return False
            tokens += [guess, answer.value]
            log_probs += [float(reply.value["log_prob"]), 0.0]
        cells = {
            "tokens": [np.array(tokens)],
            "is_generated": [np.array(tokens) < NUMBERS],
            "log_probs": [np.array(log_probs)],
            "reward": [float(tokens[-1] == FOUND)],
        }
        with contextlib.suppress(rt.LeaseLost):  # play_groups learns of that too
            await self.table.write([row], cells, version=newest)  # transport
        return True

    async def play_groups(self) -> None:
        size, version = self.options.group_size, self.served_version
        async for group in self.table.batches("rollout", size, version=version):  # transport
            ended = await asyncio.gather(*map(self.play_episode, group))
            if sum(ended) < 2:  # there is nothing to compare, so this attempt has failed
                await group.release()  # transport
                continue
            with contextlib.suppress(rt.LeaseLost):  # somebody else has been given the group
                rows = list(itertools.compress(group, ended))
                marks = {"ended": [True] * len(rows)}
                await self.table.write(rows, marks, completes=group, trim=True)  # transport


def act(run: rt.Run, options: Options) -> None:
    async def play() -> None:
        table = await aio.Table(run, "episodes", **table_settings(options))  # transport
        generation = await aio.Service(run, "generation")  # transport
        tools = await aio.Service(run, "tools")  # transport
        agent = Agent(options, table, generation, tools)
        at_once = (options.max_lag + 1) * options.groups_per_step
        await asyncio.gather(*(agent.play_groups() for _ in range(at_once)))

    asyncio.run(play())


# The trainer


def advantages(batch: rt.Batch, options: Options) -> np.ndarray:
    """Each reward, standardised within its group, however many episodes that has."""
    rewards = defaultdict(list)
    for row in batch:
        rewards[row.key // options.group_size].append(row.value["reward"])
    groups = rewards.values()
    return np.array([(r - fmean(own)) / (pstdev(own) or 1) for own in groups for r in own])


def gradient(logits: np.ndarray, batch: rt.Batch, options: Options) -> np.ndarray:
    """Of the clipped objective, as a mean over the episodes."""
    total, of_rows = np.zeros_like(logits), advantages(batch, options)
    for packed in batch.pack(options.micro_batch_tokens):  # transport
        tokens, places = packed.data["tokens"], packed.data["is_generated"].nonzero()[0]
        contexts, guesses = tokens[places - 1], tokens[places]
        advantage = np.repeat(of_rows[packed.rows], np.diff(packed.cu_seqlens))[places]
        chances = probabilities(logits[contexts])
        ratios = chances[range(len(places)), guesses] / np.exp(packed.data["log_probs"][places])
        is_clipped = (ratios - 1) * np.sign(advantage) > options.clip
        weight = ratios * advantage * ~is_clipped
        np.add.at(total, contexts, weight[:, None] * (np.eye(NUMBERS)[guesses] - chances))
    return total / len(batch)


def train(run: rt.Run, options: Options) -> None:
    folder = Path(options.checkpoints)
    folder.mkdir(parents=True, exist_ok=True)
    table = rt.Table(run, "episodes", reader="trainer", **table_settings(options))  # transport
    weights = rt.Weights(run)  # transport

    def archive() -> None:
        rt.archive(table, folder / "episodes.parquet", stage="train", drain=True)  # transport

    def checkpoint() -> None:
        state = table.state_dict()  # transport
        saved = {"version": version, "logits": logits.tolist(), "table": state}
        (folder / "checkpoint.new").write_text(json.dumps(saved))
        (folder / "checkpoint.new").replace(folder / "checkpoint.json")
        table.commit(state)  # transport
        archive()

    saved: dict[str, Any] = {"version": 0, "logits": np.zeros((FOUND, NUMBERS)), "table": {}}
    if (folder / "checkpoint.json").exists():
        saved = json.loads((folder / "checkpoint.json").read_text())
    version, logits = saved["version"], np.array(saved["logits"])
    archive()  # from its first call on, the table keeps for it what is trained on or dropped
    table.load_state_dict(saved["table"])  # transport
    weights.publish({"logits": logits}, version=version)  # transport
    # Episodes that are under way may be using weights that the checkpoint has abandoned.
    table.reissue(table.rows(), stage="rollout")  # transport
    print(f"starting at v{version}", flush=True)

    size = options.groups_per_step * options.group_size
    while True:
        try:
            batch = table.take(  # transport
                "train", size, version=version, max_version=version, redo="rollout"
            )
        except rt.Finished:
            break
        with batch:  # transport
            logits = logits + options.learning_rate * gradient(logits, batch, options)
        lags = [version - row.version for row in batch if row.version is not None]
        version += 1
        weights.publish({"logits": logits}, version=version)  # transport
        print(
            f"v{version}: reward {fmean(row['reward'] for row in batch.values):.2f}, "
            f"{len(batch)} episodes, lag {min(lags)} to {max(lags)}, "
            f"prompts {sorted({key // options.group_size for key in batch.keys})}",
            flush=True,
        )
        if version % options.checkpoint_every == 0:
            checkpoint()
    checkpoint()


ROLES = {
    "trainer": train,
    "feeder": feed,
    "agent": act,
    "generator": generate,
    "tools": serve_tools,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("role", choices=ROLES)
    for field in dataclasses.fields(Options):
        flag, default = f"--{field.name.replace('_', '-')}", field.default
        parser.add_argument(flag, type=type(default), default=default, help=f"default: {default!r}")
    arguments = vars(parser.parse_args())
    role, options = arguments.pop("role"), Options(**arguments)
    if options.group_size < 2:
        parser.error("--group-size must be at least 2")
    with rt.connect() as run:  # transport
        ROLES[role](run, options)


if __name__ == "__main__":
    main()
