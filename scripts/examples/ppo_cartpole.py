"""PPO on CartPole, with the trainer and its workers as separate processes.

    rl-transport launch --trainer "python ppo_cartpole.py trainer" \\
        --role worker:2="python ppo_cartpole.py worker"

The same command resumes from the latest checkpoint. The parts can also be started by hand, in any
order. Each line that uses rl_transport ends in `# transport`.
"""

import argparse
import dataclasses
import os
import sys
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

import rl_transport as rt


@dataclass
class Options:
    url: str = ""  # else $RL_TRANSPORT_URL, else local port 6379
    # `rl-transport launch` sets these variables.
    run: str = os.environ.get("RL_TRANSPORT_RUN", "ppo-cartpole")
    num_workers: int = int(os.environ.get("RL_TRANSPORT_NUM_WORKERS", 2))
    worker: int = int(os.environ.get("RL_TRANSPORT_WORKER", 0))
    device: str = "cpu"
    seed: int = 0

    checkpoints: str = "checkpoints/ppo"  # training resumes from what it finds here
    checkpoint_every: int = 5

    goal: float = 475.0  # the mean return over the last 100 episodes that ends training
    max_updates: int = 100
    episodes_per_update: int = 16
    epochs: int = 8
    minibatches: int = 4
    learning_rate: float = 1e-3
    discount: float = 0.99
    trace_decay: float = 0.95
    clip: float = 0.2


def network(outputs: int, options: Options) -> nn.Module:
    layers = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    return nn.Sequential(*layers).to(options.device)


@torch.no_grad()
def play(env: Any, actor: nn.Module, number: int, options: Options) -> dict[str, Any]:
    """Seeded by its number, so an episode is the same whichever worker plays it."""
    random = np.random.default_rng([options.seed, number])
    observation, _ = env.reset(seed=int(random.integers(2**63)))
    observations, actions, log_probs, rewards = [observation], [], [], []
    terminated = truncated = False
    while not (terminated or truncated):
        log_chances = actor(torch.as_tensor(observation, device=options.device)).log_softmax(0)
        left, right = log_chances.tolist()
        action = int(random.random() < np.exp(right))
        observation, reward, terminated, truncated, _ = env.step(action)
        observations.append(observation)
        actions.append(action)
        log_probs.append(right if action else left)
        rewards.append(reward)
    return {
        "observations": torch.as_tensor(np.array(observations), device=options.device),
        "actions": torch.tensor(actions, device=options.device),
        "log_probs": torch.tensor(log_probs, device=options.device),
        "rewards": torch.tensor(rewards, device=options.device),
        "terminated": bool(terminated),
    }


def work(run: rt.Run, options: Options) -> None:
    env, actor = gymnasium.make("CartPole-v1"), network(2, options)
    weights = rt.Weights(run)  # transport
    with rt.RolloutPublisher(run, options.worker, options.num_workers) as publisher:  # transport
        for number in publisher.requests():  # transport
            weights.poll(into=actor)  # transport
            episode = play(env, actor, number, options)
            publisher.store(episode, number=number, version=weights.version)  # transport


@torch.no_grad()
def samples(episode: dict[str, Any], critic: nn.Module, options: Options) -> tuple[Tensor, ...]:
    """An episode's steps, with generalised advantage estimates and the critic's targets."""
    values = critic(episode["observations"]).squeeze(1)
    if episode["terminated"]:
        values[-1] = 0
    rewards = episode["rewards"] * (1 - options.discount)  # keeps values between 0 and 1
    estimates = (rewards + options.discount * values[1:] - values[:-1]).tolist()
    for step in reversed(range(len(estimates) - 1)):
        estimates[step] += options.discount * options.trace_decay * estimates[step + 1]
    advantages = values.new_tensor(estimates)
    steps = episode["observations"][:-1], episode["actions"], episode["log_probs"]
    return *steps, advantages, advantages + values[:-1]


def learn(
    model: nn.ModuleDict, optimizer: torch.optim.Optimizer, episodes: list[Any], options: Options
) -> None:
    columns = zip(*(samples(each, model["critic"], options) for each in episodes), strict=True)
    observations, actions, log_probs, advantages, targets = map(torch.cat, columns)
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    for _ in range(options.epochs):
        for rows in torch.randperm(len(actions)).chunk(options.minibatches):
            policy = Categorical(logits=model["actor"](observations[rows]))
            ratios = (policy.log_prob(actions[rows]) - log_probs[rows]).exp()
            clipped = ratios.clamp(1 - options.clip, 1 + options.clip)
            gain = torch.min(ratios * advantages[rows], clipped * advantages[rows]).mean()
            errors = model["critic"](observations[rows]).squeeze(1) - targets[rows]
            optimizer.zero_grad()
            (errors.square().mean() - gain).backward()
            optimizer.step()


def save(checkpoint: dict[str, Any], path: Path) -> None:
    """A kill leaves either the earlier checkpoint or this one, and never half of one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(checkpoint, partial := path.with_suffix(".partial"))
    partial.replace(path)


def train(run: rt.Run, options: Options) -> bool:
    torch.manual_seed(options.seed)
    model = nn.ModuleDict({"actor": network(2, options), "critic": network(1, options)})
    optimizer = torch.optim.Adam(model.parameters(), options.learning_rate)
    update, start, solved = 0, 0, False
    returns: deque[float] = deque(maxlen=100)
    if (path := Path(options.checkpoints, "trainer.pt")).exists():
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        torch.set_rng_state(checkpoint["random"])
        update, start, solved = checkpoint["progress"]
        returns.extend(checkpoint["returns"])
        print(f"resumed from {path} at update {update}, mean return {fmean(returns):.2f}")

    weights = rt.Weights(run)  # transport
    with rt.TrainerFetcher(run) as fetcher:  # transport
        # This begins a launch, and drops what was played after the checkpoint.
        fetcher.restart(at=start)  # transport
        while update < options.max_updates and not solved:
            numbers = range(start, start + options.episodes_per_update)
            weights.publish(model["actor"].state_dict(), version=update)  # transport
            with fetcher.fetch(numbers, timeout=300, device=options.device) as batch:  # transport
                learn(model, optimizer, batch.values, options)
                returns.extend(episode["rewards"].sum().item() for episode in batch.values)
            update, start = update + 1, numbers.stop
            solved = len(returns) == returns.maxlen and fmean(returns) >= options.goal

            if solved or update % options.checkpoint_every == 0:
                checkpoint = {
                    "model": model.state_dict(),
                    "optimizer": optimizer.state_dict(),
                    "random": torch.get_rng_state(),
                    "progress": (update, start, solved),
                    "returns": list(returns),
                }
                save(checkpoint, path)
            print(f"update {update}: {start} episodes, mean return {fmean(returns):.2f}")
            sys.stdout.flush()
        fetcher.finish()  # transport
    return solved


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("role", choices=["trainer", "worker"])
    for field in dataclasses.fields(Options):
        flag, default = f"--{field.name.replace('_', '-')}", field.default
        parser.add_argument(flag, type=type(default), default=default, help=f"default: {default!r}")
    arguments = vars(parser.parse_args())
    role, options = arguments.pop("role"), Options(**arguments)

    with rt.connect(options.url or None, options.run) as run:  # transport
        if role == "worker":
            work(run, options)
        elif not train(run, options):
            sys.exit(f"no mean return of {options.goal:g} in {options.max_updates} updates")


if __name__ == "__main__":
    main()
