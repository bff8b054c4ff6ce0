"""Ape-X DQN: actors explore, each with its own epsilon, and one learner samples by priority.

    rl-transport launch --trainer "python apex_dqn.py learner" \\
        --role actor:2="python apex_dqn.py actor"

The same command resumes from the latest checkpoint. `--game Pong` plays Atari instead of CartPole.
Each line that uses rl_transport ends in `# transport`.
"""

import argparse
import contextlib
import copy
import dataclasses
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import nn

import rl_transport as rt


@dataclass
class Options:
    url: str = ""  # else $RL_TRANSPORT_URL, else local port 6379
    # `rl-transport launch` sets these variables.
    run: str = os.environ.get("RL_TRANSPORT_RUN", "apex")
    num_workers: int = int(os.environ.get("RL_TRANSPORT_NUM_WORKERS", 2))
    worker: int = int(os.environ.get("RL_TRANSPORT_WORKER", 0))
    device: str = "cpu"  # the learner's
    seed: int = 0

    checkpoints: str = "checkpoints/apex"  # training resumes from what it finds here
    checkpoint_every: int = 2500

    game: str = ""  # an Atari game, which needs ale-py and opencv-python
    goal: float = 475.0  # the mean return of the greedy policy that ends training
    max_updates: int = 60_000
    evaluate_every: int = 500
    evaluation_episodes: int = 10

    max_steps: int = 200_000
    min_steps: int = 2000
    samples_per_insert: float = 32.0
    batch_size: int = 128
    n_step: int = 3
    discount: float = 0.99
    learning_rate: float = 5e-4
    publish_every: int = 25
    copy_target_every: int = 100

    @property
    def stack(self) -> int:
        """One Atari frame does not show which way the ball flies."""
        return 4 if self.game else 1


def make_env(options: Options) -> Any:
    """Its observations are stacks of frames, the newest last."""
    if options.game:
        env = gymnasium.make(f"ale_py:ALE/{options.game}-v5", frameskip=1)
        env = gymnasium.wrappers.AtariPreprocessing(env)
    else:
        env = gymnasium.make("CartPole-v1")
    return gymnasium.wrappers.FrameStackObservation(env, options.stack)


class QNetwork(nn.Module):
    """A dueling network: the value of a state, plus the advantage of each action."""

    def __init__(self, env: Any, options: Options) -> None:
        super().__init__()
        self.scale = 1 / 255 if options.game else 1.0
        if options.game:
            sizes = (options.stack, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)
            layers = [layer for size in sizes for layer in (nn.Conv2d(*size), nn.ReLU())]
            layers += [nn.Flatten(), nn.Linear(3136, 128), nn.ReLU()]
        else:
            layers = [nn.Flatten(), nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Linear(128, 1 + env.action_space.n))

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        outputs = self.layers(observations * self.scale)
        value, advantages = outputs[:, :1], outputs[:, 1:]
        return value + advantages - advantages.mean(1, keepdim=True)

    @torch.no_grad()
    def best_action(self, observation: Any) -> int:
        device = self.layers[-1].weight.device
        return int(self(torch.as_tensor(observation, device=device)[None]).argmax())


def open_buffer(run: rt.Run, options: Options) -> rt.TrajectoryBuffer:
    return rt.TrajectoryBuffer(  # transport
        run,
        "experience",
        sampler="prioritized",
        exponent=0.6,
        max_steps=options.max_steps,
        min_steps=options.min_steps,
        samples_per_insert=options.samples_per_insert,  # so that neither side runs away
    )


def act(run: rt.Run, options: Options) -> None:
    env = make_env(options)
    network = QNetwork(env, options)
    epsilon = 0.4 ** (1 + 3 * options.worker / max(1, options.num_workers - 1))
    weights = rt.Weights(run)  # transport
    weights.latest(into=network)  # transport
    # With the version in the seed, a resumed job does not play its first episodes again.
    random = np.random.default_rng([options.seed, options.worker, weights.version])  # transport
    writer = open_buffer(run, options).writer(worker=options.worker)  # transport
    observation, _ = env.reset(seed=int(random.integers(2**63)))
    while True:
        if random.random() < epsilon:
            action = int(random.integers(env.action_space.n))
        else:
            action = network.best_action(observation)
        following, reward, terminated, truncated, _ = env.step(action)
        # Only the newest frame is stored. The buffer makes the stacks again.
        step = {"obs": observation[-1], "action": action, "reward": np.float32(np.sign(reward))}
        writer.append(step, version=weights.version)  # transport
        observation = following
        if terminated or truncated:
            writer.end({"obs": following[-1]}, terminated=terminated)  # transport
            observation, _ = env.reset()
        if random.random() < 0.02:
            weights.poll(into=network)  # transport


def td_errors(network: QNetwork, target: QNetwork, batch: Any) -> torch.Tensor:
    """Double Q-learning: the network chooses the next action, and the target network values it."""
    with torch.no_grad():
        choices = network(batch["next_obs"]).argmax(1, keepdim=True)
        later = target(batch["next_obs"]).gather(1, choices).squeeze(1)
    values = network(batch["obs"]).gather(1, batch["action"][:, None]).squeeze(1)
    return values - (batch["reward"] + batch["discount"] * later)


def greedy_return(env: Any, network: QNetwork) -> float:
    (observation, _), total, is_over = env.reset(), 0.0, False
    while not is_over:
        observation, reward, terminated, truncated, _ = env.step(network.best_action(observation))
        total, is_over = total + reward, terminated or truncated
    return total


def save(checkpoint: dict[str, Any], path: Path) -> None:
    """A kill leaves either the earlier checkpoint or this one, and never half of one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(checkpoint, partial := path.with_suffix(".partial"))
    partial.replace(path)


def learn(run: rt.Run, options: Options) -> bool:
    torch.manual_seed(options.seed)
    env = make_env(options)
    env.reset(seed=options.seed)
    network = QNetwork(env, options).to(options.device)
    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), options.learning_rate, fused=True)
    parts = {"network": network, "target": target, "optimizer": optimizer}
    path, snapshot = (Path(options.checkpoints, name) for name in ("learner.pt", "replay.parquet"))
    update, solved = 0, False
    if path.exists():
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        update, solved = checkpoint["progress"]
        print(f"resumed from {path} at update {update}", flush=True)

    run.begin()  # transport
    weights, buffer = rt.Weights(run), open_buffer(run, options)  # transport
    # A server that was kept still has the steps that were played after the checkpoint. Actors wait
    # for this launch's first weights, so nothing is written until the buffer is restored.
    buffer.clear()  # transport
    if update and snapshot.exists():
        rt.load(snapshot, buffer)  # transport
    weights.publish(network.state_dict(), version=update)  # transport

    shape = {"n_step": options.n_step, "gamma": options.discount, "stack": options.stack}
    while update < options.max_updates and not solved:
        sample = buffer.transitions(options.batch_size, **shape, timeout=300)  # transport
        batch = {name: torch.as_tensor(x, device=options.device) for name, x in sample.data.items()}
        importance = torch.as_tensor(sample.importance(0.4), device=options.device)  # transport
        errors = td_errors(network, target, batch)
        losses = nn.functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")
        optimizer.zero_grad()
        (importance * losses).mean().backward()
        optimizer.step()
        buffer.set_priorities(sample.keys, errors.detach().abs() + 1e-3)  # transport

        update += 1
        if update % options.publish_every == 0:
            weights.publish(network.state_dict(), version=update)  # transport
        if update % options.copy_target_every == 0:
            target.load_state_dict(network.state_dict())
        if update % options.evaluate_every == 0:
            mean = fmean(greedy_return(env, network) for _ in range(options.evaluation_episodes))
            solved, steps = mean >= options.goal, buffer.stats()["items"]  # transport
            print(f"update {update}: {steps} steps stored, mean return {mean:.1f}", flush=True)
        if solved or update % options.checkpoint_every == 0:
            states = {name: part.state_dict() for name, part in parts.items()}
            save({**states, "progress": (update, solved)}, path)
            # The snapshot comes second, so that it never has steps of weights that were not saved.
            rt.archive(buffer, snapshot)  # transport
    buffer.finish()  # transport
    return solved


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("role", choices=["learner", "actor"])
    for field in dataclasses.fields(Options):
        flag, default = f"--{field.name.replace('_', '-')}", field.default
        parser.add_argument(flag, type=type(default), default=default, help=f"default: {default!r}")
    arguments = vars(parser.parse_args())
    role, options = arguments.pop("role"), Options(**arguments)

    # Once the learner has finished the buffer, an actor's next write raises Finished.
    with contextlib.suppress(rt.Finished), rt.connect(options.url or None, options.run) as run:
        if role == "actor":
            act(run, options)
        elif not learn(run, options):
            sys.exit(f"no mean return of {options.goal:g} in {options.max_updates} updates")


if __name__ == "__main__":
    main()
