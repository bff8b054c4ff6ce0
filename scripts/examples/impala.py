"""IMPALA on CartPole without its velocities, so the policy needs a memory.

    rl-transport launch --trainer "python impala.py learner" \\
        --role inference="python impala.py inference" --role actor:2="python impala.py actor"

Actors only step environments. They get their actions from a service, which has the policy and its
recurrent state. Each line that uses rl_transport ends in `# transport`.
"""

import argparse
import dataclasses
import os
import sys
from collections import deque
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

import rl_transport as rt


@dataclass
class Options:
    url: str = ""  # else $RL_TRANSPORT_URL, else local port 6379
    # `rl-transport launch` sets these variables.
    run: str = os.environ.get("RL_TRANSPORT_RUN", "impala")
    worker: int = int(os.environ.get("RL_TRANSPORT_WORKER", 0))
    seed: int = 0

    goal: float = 475.0  # the mean return over the last 100 episodes that ends training
    max_updates: int = 10_000
    report_every: int = 100
    environments: int = 32  # of each actor
    unroll_length: int = 20
    unrolls_per_update: int = 2
    memory_size: int = 64
    learning_rate: float = 2e-3
    discount: float = 0.99
    entropy_bonus: float = 0.002


class Agent(nn.Module):
    def __init__(self, options: Options) -> None:
        super().__init__()
        self.core = nn.GRUCell(3, options.memory_size)
        self.head = nn.Sequential(nn.Linear(options.memory_size, 64), nn.Tanh(), nn.Linear(64, 3))

    def forward(self, seen: Tensor, is_last: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        """Log-probabilities, values and the next state. The inputs are (time, environment, ...)."""
        memories = []
        for inputs, goes_on in zip(seen, ~is_last[..., None], strict=True):
            memories.append(memory := self.core(inputs, state))
            state = memory * goes_on
        outputs = self.head(torch.stack(memories))
        return outputs[..., :2].log_softmax(-1), outputs[..., 2], state


def open_queue(run: rt.Run, options: Options) -> rt.Queue:
    """It is short, so the actors never get far ahead of the learner."""
    return rt.Queue(run, "unrolls", max_items=2 * options.unrolls_per_update)  # transport


@torch.no_grad()
def infer(run: rt.Run, options: Options) -> None:
    torch.manual_seed(options.seed + options.worker)
    agent, weights = Agent(options), rt.Weights(run)  # transport
    weights.latest(into=agent)  # transport
    # A key that is unknown here starts with an empty memory. It is new, or its server has died.
    states: dict[Any, Tensor] = {}
    empty = torch.zeros(options.environments, options.memory_size)
    with rt.Service(run, "policy") as policy:  # transport
        for requests in policy.batches(64):  # transport
            with requests:  # transport
                weights.poll(into=agent)  # transport
                keys, asked = [each.key for each in requests], requests.stack()  # transport
                before = torch.stack([states.get(key, empty) for key in keys])
                seen = torch.from_numpy(asked["seen"]).view(1, -1, 3)
                is_last = torch.from_numpy(asked["is_last"]).view(1, -1)
                log_probs, _, after = agent(seen, is_last, before.flatten(0, 1))
                states.update(zip(keys, after.view_as(before), strict=True))
                actions = log_probs[0].exp().multinomial(1)
                answers = {
                    "action": actions.view(len(keys), -1).numpy(),
                    "log_prob": log_probs[0].gather(1, actions).view(len(keys), -1).numpy(),
                    "state": before.numpy(),
                }
                requests.reply_stacked(answers, version=weights.version)  # transport


def act(run: rt.Run, options: Options) -> None:
    size = options.environments
    envs = gymnasium.make_vec("CartPole-v1", size)
    observation, _ = envs.reset(seed=1000 * options.seed + options.worker)
    push, totals, is_last = np.zeros(size), np.zeros(size), np.zeros(size, bool)
    policy, queue = rt.Service(run, "policy"), open_queue(run, options)  # transport
    steps: list[dict[str, Any]] = []
    returns: list[float] = []
    while True:
        # The agent sees the cart's position, the pole's angle, and which way it has last pushed.
        seen = np.stack([observation[:, 0], 10 * observation[:, 2], push], 1, dtype=np.float32)
        request = {"seen": seen, "is_last": is_last}
        answer = policy.call(request, key=options.worker, timeout=300).value  # transport
        observation, reward, terminated, truncated, _ = envs.step(answer["action"])
        steps.append({**request, **answer, "reward": reward, "terminated": terminated})
        # After an episode's last observation, `step` ignores the action and resets.
        push = np.where(is_last, 0, 2 * answer["action"] - 1)
        is_last = terminated | truncated
        totals += reward
        returns += totals[is_last].tolist()
        totals[is_last] = 0
        if len(steps) > options.unroll_length:
            names = steps[0].keys() - {"state"}
            columns = {name: np.stack([step[name] for step in steps]) for name in names}
            unroll = {"steps": columns, "state": steps[0]["state"], "returns": returns}
            queue.put(unroll, worker=options.worker)  # transport
            steps, returns = steps[-1:], []  # the last step was only there to bootstrap from


def v_trace_loss(agent: Agent, unrolls: list[Any], options: Options) -> Tensor:
    steps = {
        name: torch.from_numpy(np.concatenate([each["steps"][name] for each in unrolls], 1))
        for name in unrolls[0]["steps"]
    }
    state = torch.from_numpy(np.concatenate([each["state"] for each in unrolls]))
    log_probs, values, _ = agent(steps["seen"], steps["is_last"], state)
    chosen = log_probs.gather(2, steps["action"][..., None]).squeeze(2)
    with torch.no_grad():
        # The policy has moved on since it acted. These weights correct for that.
        ratios = (chosen - steps["log_prob"]).exp().clamp(max=1) * ~steps["is_last"]
        rewards, discounts = 0.1 * steps["reward"], options.discount * ~steps["terminated"]
        advantages, targets = torch.zeros_like(values), values.clone()
        for t in reversed(range(options.unroll_length)):
            advantages[t] = ratios[t] * (rewards[t] + discounts[t] * targets[t + 1] - values[t])
            targets[t] += advantages[t]
    entropy = -(log_probs.exp() * log_probs).sum(2)
    losses = 0.25 * (values - targets).square() - advantages * chosen
    return (losses - options.entropy_bonus * entropy).mean()


def learn(run: rt.Run, options: Options) -> bool:
    torch.manual_seed(options.seed)
    agent = Agent(options)
    optimizer = torch.optim.Adam(agent.parameters(), options.learning_rate, fused=True)
    returns: deque[float] = deque(maxlen=100)
    run.begin()  # transport
    weights, queue = rt.Weights(run), open_queue(run, options)  # transport
    # An earlier launch may have left unrolls. Nobody acts until the first weights are published.
    queue.clear()  # transport
    for update in range(1, options.max_updates + 1):
        weights.publish(agent.state_dict(), version=update)  # transport
        with queue.get(options.unrolls_per_update, timeout=300) as batch:  # transport
            unrolls = batch.values  # transport
        optimizer.zero_grad()
        v_trace_loss(agent, unrolls, options).backward()
        nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
        optimizer.step()

        returns.extend(total for unroll in unrolls for total in unroll["returns"])
        mean = fmean(returns or [0])
        solved = len(returns) == returns.maxlen and mean >= options.goal
        if solved or update % options.report_every == 0:
            steps = update * len(unrolls) * options.unroll_length * options.environments
            print(f"update {update}: {steps} steps, mean return {mean:.1f}", flush=True)
        if solved:
            return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("role", choices=["learner", "inference", "actor"])
    for field in dataclasses.fields(Options):
        flag, default = f"--{field.name.replace('_', '-')}", field.default
        parser.add_argument(flag, type=type(default), default=default, help=f"default: {default!r}")
    arguments = vars(parser.parse_args())
    role, options = arguments.pop("role"), Options(**arguments)

    with rt.connect(options.url or None, options.run) as run:  # transport
        if role == "inference":
            infer(run, options)
        elif role == "actor":
            act(run, options)
        elif not learn(run, options):
            sys.exit(f"no mean return of {options.goal:g} in {options.max_updates} updates")


if __name__ == "__main__":
    main()
