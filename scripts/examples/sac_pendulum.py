"""SAC: actors step vector environments, a learner trains, and an evaluator scores the policy.

    rl-transport launch --trainer "python sac_pendulum.py learner" \\
        --role actor="python sac_pendulum.py actor" \\
        --role evaluator="python sac_pendulum.py evaluator"

The same command resumes from the latest checkpoint.
Each line that uses rl_transport ends in `# transport`.
"""

import argparse
import contextlib
import copy
import dataclasses
import math
import os
import sys
from dataclasses import dataclass
from pathlib import Path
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
    run: str = os.environ.get("RL_TRANSPORT_RUN", "sac")
    worker: int = int(os.environ.get("RL_TRANSPORT_WORKER", 0))
    device: str = "cpu"  # the learner's
    seed: int = 0

    checkpoints: str = "checkpoints/sac"  # training resumes from what it finds here
    checkpoint_every: int = 1000

    goal: float = -200.0  # the evaluator's mean return that ends training
    max_updates: int = 30_000
    evaluate_every: int = 500
    evaluation_episodes: int = 16

    num_envs: int = 16  # in each actor
    min_steps: int = 2000
    samples_per_insert: float = 32.0
    batch_size: int = 128
    n_step: int = 3
    discount: float = 0.98
    learning_rate: float = 2e-3
    target_rate: float = 0.01
    publish_every: int = 25


OBSERVATION_SIZE, ACTION_SIZE, MOST_TORQUE = 3, 1, 2.0


def network(inputs: int, outputs: int) -> nn.Module:
    hidden = nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


class Policy(nn.Module):
    """A Gaussian that is squashed to actions between -1 and 1."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = network(OBSERVATION_SIZE, 2 * ACTION_SIZE)

    def forward(self, obs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Random actions, and their log-probabilities."""
        mean, log_std = self.layers(obs).chunk(2, -1)
        log_std, noise = log_std.clamp(-5, 2), torch.randn_like(mean)
        action = torch.tanh(mean + noise * log_std.exp())
        density = -(noise**2 + math.log(2 * math.pi)) / 2 - log_std
        return action, (density - torch.log(1 - action**2 + 1e-6)).sum(-1)

    def best_action(self, obs: torch.Tensor) -> torch.Tensor:
        return self.layers(obs)[:, :ACTION_SIZE].tanh()


class Critics(nn.ModuleList):
    """Two estimates of an action's value. Taking the lower one guards against optimism."""

    def __init__(self) -> None:
        super().__init__(network(OBSERVATION_SIZE + ACTION_SIZE, 1) for _ in range(2))

    def forward(self, obs: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        inputs = torch.cat([obs, action], -1)
        return torch.cat([critic(inputs) for critic in self], -1)


class Agent(nn.Module):
    """All that the learner trains."""

    def __init__(self) -> None:
        super().__init__()
        self.policy, self.critics = Policy(), Critics()
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_temperature = nn.Parameter(torch.zeros(()))

    def compute_gradients(self, batch: dict[str, torch.Tensor]) -> None:
        temperature = self.log_temperature.detach().exp()
        with torch.no_grad():
            action, log_prob = self.policy(batch["next_obs"])
            later = self.targets(batch["next_obs"], action).amin(-1) - temperature * log_prob
            wanted = batch["reward"] + batch["discount"] * later
        errors = self.critics(batch["obs"], batch["action"]) - wanted[:, None]
        errors.square().mean().backward()

        action, log_prob = self.policy(batch["obs"])
        policy_loss = temperature * log_prob - self.critics(batch["obs"], action).amin(-1)
        temperature_loss = self.log_temperature * (ACTION_SIZE - log_prob.detach())
        trained = [*self.policy.parameters(), self.log_temperature]
        (policy_loss + temperature_loss).mean().backward(inputs=trained)

    @torch.no_grad()
    def move_targets(self, rate: float) -> None:
        for target, critic in zip(
            self.targets.parameters(), self.critics.parameters(), strict=True
        ):
            target.lerp_(critic, rate)


def open_buffer(run: rt.Run, options: Options) -> rt.TrajectoryBuffer:
    return rt.TrajectoryBuffer(  # transport
        run,
        "experience",
        min_steps=options.min_steps,
        samples_per_insert=options.samples_per_insert,  # so that neither side runs away
    )


@torch.no_grad()
def act(run: rt.Run, options: Options) -> None:
    envs, policy = gymnasium.make_vec("Pendulum-v1", options.num_envs), Policy()
    weights = rt.Weights(run)  # transport
    weights.latest(into=policy)  # transport
    # With the version in the seed, a resumed job does not play its first episodes again.
    random = np.random.default_rng([options.seed, options.worker, weights.version])  # transport
    torch.manual_seed(seed := int(random.integers(2**62)))
    obs, _ = envs.reset(seed=seed)
    buffer = open_buffer(run, options)
    writer = buffer.vector_writer(options.num_envs, worker=options.worker)  # transport
    while True:
        action = policy(torch.as_tensor(obs))[0].numpy()
        following, reward, terminated, truncated, _ = envs.step(MOST_TORQUE * action)
        # The step after an episode's end only resets. The writer knows that, and keeps its
        # observation as that episode's last.
        writer.append(  # transport
            {"obs": obs, "action": action, "reward": reward.astype(np.float32)},
            terminated=terminated,
            truncated=truncated,
            version=weights.version,
        )
        obs = following
        weights.poll(into=policy)  # transport


@torch.no_grad()
def evaluate(run: rt.Run, options: Options) -> None:
    """It has a series of weights of its own, so it scores only what the learner asks it to."""
    envs, policy = gymnasium.make_vec("Pendulum-v1", options.evaluation_episodes), Policy()
    candidates, scores = rt.Weights(run, "candidates"), rt.Queue(run, "scores")  # transport
    for _ in candidates.follow(into=policy):  # transport
        (obs, _), returns, is_over = envs.reset(seed=options.seed), 0.0, False
        while not is_over:  # all of Pendulum's episodes have the same length
            action = policy.best_action(torch.as_tensor(obs)).numpy()
            obs, reward, _, truncated, _ = envs.step(MOST_TORQUE * action)
            returns, is_over = returns + reward, truncated.all()
        scores.put(float(np.mean(returns)), version=candidates.version)  # transport


def new_scores(scores: rt.Queue) -> list[tuple[Any, float]]:
    """The versions that have been scored since the last call. The learner never waits for one."""
    with contextlib.suppress(rt.Timeout), scores.get(1, timeout=0) as batch:  # transport
        return [(item.version, item.value) for item in batch]
    return []


def save(checkpoint: dict[str, Any], path: Path) -> None:
    """A kill leaves either the earlier checkpoint or this one, and never half of one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(checkpoint, partial := path.with_suffix(".partial"))
    partial.replace(path)


def learn(run: rt.Run, options: Options) -> bool:
    torch.manual_seed(options.seed)
    agent = Agent().to(options.device)
    optimizer = torch.optim.Adam(agent.parameters(), options.learning_rate, fused=True)
    path, snapshot = (Path(options.checkpoints, name) for name in ("learner.pt", "replay.parquet"))
    update, solved = 0, False
    if path.exists():
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        agent.load_state_dict(checkpoint["agent"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        update, solved = checkpoint["progress"]
        print(f"resumed from {path} at update {update}", flush=True)

    run.begin()  # transport
    weights, candidates = rt.Weights(run), rt.Weights(run, "candidates")  # transport
    buffer, scores = open_buffer(run, options), rt.Queue(run, "scores")  # transport
    # A server that was kept still has the steps and scores from after the checkpoint. The other
    # roles wait for this launch's first weights, so they write nothing until that is put right.
    buffer.clear()  # transport
    while new_scores(scores):
        pass
    if update and snapshot.exists():
        rt.load(snapshot, buffer)  # transport
    weights.publish(agent.policy.state_dict(), version=update)  # transport

    shape = {"n_step": options.n_step, "gamma": options.discount}
    while update < options.max_updates and not solved:
        data = buffer.transitions(options.batch_size, **shape, timeout=300).data  # transport
        optimizer.zero_grad()
        agent.compute_gradients(
            {k: torch.as_tensor(v, device=options.device) for k, v in data.items()}
        )
        optimizer.step()
        agent.move_targets(options.target_rate)

        update += 1
        if update % options.evaluate_every == 0:
            candidates.publish(agent.policy.state_dict(), version=update)  # transport
        if update % options.publish_every == 0:
            weights.publish(agent.policy.state_dict(), version=update)  # transport
            for version, mean in new_scores(scores):
                solved, steps = mean >= options.goal, buffer.stats()["items"]  # transport
                print(f"update {version}: {steps} steps stored, mean return {mean:.1f}", flush=True)
        if solved or update % options.checkpoint_every == 0:
            states = {"agent": agent.state_dict(), "optimizer": optimizer.state_dict()}
            save({**states, "progress": (update, solved)}, path)
            # The snapshot comes second, so that it never has steps of weights that were not saved.
            rt.archive(buffer, snapshot)  # transport
    buffer.finish()  # transport
    return solved


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("role", choices=["learner", "actor", "evaluator"])
    for field in dataclasses.fields(Options):
        flag, default = f"--{field.name.replace('_', '-')}", field.default
        parser.add_argument(flag, type=type(default), default=default, help=f"default: {default!r}")
    arguments = vars(parser.parse_args())
    role, options = arguments.pop("role"), Options(**arguments)

    # Once the learner has finished the buffer, an actor's next write raises Finished.
    with contextlib.suppress(rt.Finished), rt.connect(options.url or None, options.run) as run:
        if role == "actor":
            act(run, options)
        elif role == "evaluator":
            evaluate(run, options)
        elif not learn(run, options):
            sys.exit(f"no mean return of {options.goal:g} in {options.max_updates} updates")


if __name__ == "__main__":
    main()
