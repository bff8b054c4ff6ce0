"""GRPO teaches a small language model to finish "The sum of 3 and 4 is" with " 7."

    python grpo.py all          # the three parts below, on a private server unless one is given

    python grpo.py trainer      # writes prompts, learns, publishes weights
    python grpo.py rollout      # samples responses; start as many as you like
    python grpo.py reward       # scores them; likewise

Start the parts in any order. Each line that uses rl_transport ends in `# transport`.
"""

import argparse
import contextlib
import dataclasses
import multiprocessing
import os
import random
import re
import time
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

import rl_transport as rt

# A stage gets a row once the columns that it needs have been written.
STAGES = {
    "rollout": ["prompt"],
    "reward": ["text", "answer"],
    "train": ["prompt", "response", "log_probs", "reward"],
}


@dataclass
class Options:
    url: str = ""  # else $RL_TRANSPORT_URL
    run: str = "grpo"
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a name on the hub, or a directory
    device: str = "cpu"
    threads: int = 1  # in each process
    seed: int = 0

    updates: int = 50
    prompts_per_update: int = 4
    group_size: int = 8  # responses to each prompt
    response_tokens: int = 4
    ahead: int = 1  # how many updates the rollouts may run ahead of the trainer
    trained_layers: int = 4  # counted from the top; the rest of the model is frozen
    learning_rate: float = 2e-4
    clip: float = 0.2


def open_table(run: rt.Run, options: Options) -> rt.Table:
    return rt.Table(run, "samples", stages=STAGES, group_size=options.group_size)  # transport


def load(options: Options) -> tuple[Any, Any, nn.Module]:
    """The tokenizer, the model, and the part of it that is trained."""
    import transformers  # here, because the reward process needs no model

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.to(options.device).requires_grad_(False)
    layers = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    return tokenizer, model, layers[-options.trained_layers :].requires_grad_(True)


def sample(tokenizer: Any, model: Any, prompt: Tensor, options: Options) -> dict[str, list[Any]]:
    """A group of responses to one prompt, each cut off after its end-of-text token."""
    prompts, end = prompt.expand(options.group_size, -1), tokenizer.eos_token_id
    output = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=options.response_tokens,
        do_sample=True,
        top_k=0,
        eos_token_id=end,
        pad_token_id=end,
        output_scores=True,
        return_dict_in_generate=True,
    )
    log_probs = model.compute_transition_scores(
        output.sequences, output.scores, normalize_logits=True
    )
    responses = output.sequences[:, len(prompt) :]
    kept = (responses == end).cumsum(1).cumsum(1) <= 1
    return {
        "response": [row[keep] for row, keep in zip(responses, kept, strict=True)],
        "log_probs": [row[keep] for row, keep in zip(log_probs, kept, strict=True)],
        "text": tokenizer.batch_decode(responses, skip_special_tokens=True),
    }


def roll_out(run: rt.Run, options: Options) -> None:
    tokenizer, model, trained = load(options)
    table, weights = open_table(run, options), rt.Weights(run)  # transport
    for group in table.batches("rollout", options.group_size, device=options.device):  # transport
        weights.poll(into=trained)  # transport
        torch.manual_seed(hash((options.seed, group.keys[0])))  # whichever process has the group
        columns = sample(tokenizer, model, group.values[0]["prompt"], options)
        with contextlib.suppress(rt.LeaseLost):  # a new trainer has cleared the table
            table.write(group.keys, columns, completes=group, version=weights.version)  # transport


def reward(text: str, answer: int) -> float:
    """1 for the right number and a full stop, and a little for a wrong one in that form."""
    match = re.match(r" (\d+)\.(?!\d)", text)
    if match is None:
        return 0.0
    return 1.0 if match[1] == str(answer) else 0.1


def score(run: rt.Run, options: Options) -> None:
    table = open_table(run, options)  # transport
    for group in table.batches("reward", options.group_size):  # transport
        rewards = [reward(row["text"], row["answer"]) for row in group.values]
        table.log("latest", group.values[0])  # transport
        with contextlib.suppress(rt.LeaseLost):
            table.write(group.keys, {"reward": rewards}, completes=group)  # transport


def advantages(rewards: Tensor, group_size: int) -> Tensor:
    """Each reward, standardised within its group. This is what spares GRPO a critic."""
    groups = rewards.double().view(-1, group_size)
    centred = groups - groups.mean(1, keepdim=True)
    return (centred / (groups.std(1, keepdim=True) + 1e-4)).flatten().float()


def loss(model: Any, rows: list[dict[str, Any]], options: Options) -> Tensor:
    """The clipped objective, averaged over each response's tokens and then over responses."""
    rows = [{**row, "tokens": torch.cat([row["prompt"], row["response"]])} for row in rows]
    padded, lengths = rt.collate(rows)  # transport
    steps = torch.arange(padded["response"].shape[1], device=options.device)
    is_real = steps < lengths["response"].to(options.device)[:, None]
    positions = (lengths["prompt"].to(options.device)[:, None] - 1 + steps) * is_real

    logits = model(padded["tokens"], use_cache=False).logits  # causal, so padding needs no mask
    logits = logits[torch.arange(len(rows))[:, None], positions]
    log_probs = logits.log_softmax(2).gather(2, padded["response"][..., None]).squeeze(2)
    ratios = (log_probs - padded["log_probs"]).exp()
    clipped = ratios.clamp(1 - options.clip, 1 + options.clip)
    rewards = torch.as_tensor(padded["reward"], device=options.device)
    advantage = advantages(rewards, options.group_size)[:, None]
    gains = torch.min(ratios * advantage, clipped * advantage) * is_real
    return -(gains.sum(1) / is_real.sum(1)).mean()


def problems(tokenizer: Any, update: int, options: Options) -> dict[str, list[Any]]:
    digit = random.Random(f"{options.seed} {update}").randrange
    pairs = [(digit(10), digit(10)) for _ in range(options.prompts_per_update)]
    return {
        "prompt": [torch.tensor(tokenizer.encode(f"The sum of {a} and {b} is")) for a, b in pairs],
        "answer": [a + b for a, b in pairs],
    }


def train(run: rt.Run, options: Options) -> None:
    tokenizer, model, trained = load(options)
    optimizer = torch.optim.Adam(trained.parameters(), options.learning_rate)
    size, asked, start = options.prompts_per_update * options.group_size, 0, time.monotonic()
    table, weights = open_table(run, options), rt.Weights(run)  # transport
    table.clear()  # transport
    for update in range(options.updates):
        weights.publish(trained.state_dict(), version=update)  # transport
        while asked < min(update + 1 + options.ahead, options.updates):
            # A shared cell is stored once for its whole group.
            cells, asked = problems(tokenizer, asked, options), asked + 1
            table.write(table.allocate(size), {}, shared=cells)  # transport

        with table.take("train", size, timeout=600, device=options.device) as batch:  # transport
            optimizer.zero_grad()
            loss(model, batch.values, options).backward()
            nn.utils.clip_grad_norm_(trained.parameters(), 1.0)
            optimizer.step()
        latest = table.metrics()["latest"]  # transport
        print(
            f"update {update + 1}: {time.monotonic() - start:.1f} s, "
            f"reward {fmean(row['reward'] for row in batch.values):.3f}, "
            f"lag {fmean(update - item.version for item in batch):.2f}, "
            f"answered {latest['text']!r} for {latest['answer']}",
            flush=True,
        )
    table.finish()  # transport


ROLES = {"trainer": train, "rollout": roll_out, "reward": score}


def play(role: str, options: Options) -> None:
    torch.set_num_threads(options.threads)
    with rt.connect(options.url or None, options.run) as run:  # transport
        ROLES[role](run, options)


def play_all(options: Options) -> None:
    with contextlib.ExitStack() as stack:
        if not (options.url or os.environ.get("RL_TRANSPORT_URL")):
            options.url = stack.enter_context(rt.local_server()).url  # transport
        for role in ("rollout", "reward"):
            worker = multiprocessing.get_context("spawn").Process(target=play, args=(role, options))
            worker.start()
            stack.callback(worker.join)
            stack.callback(worker.terminate)  # it would outlive a failed trainer
        play("trainer", options)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("role", choices=["all", *ROLES], nargs="?", default="all")
    for field in dataclasses.fields(Options):
        flag, default = f"--{field.name.replace('_', '-')}", field.default
        parser.add_argument(flag, type=type(default), default=default, help=f"default: {default!r}")
    arguments = vars(parser.parse_args())
    role, options = arguments.pop("role"), Options(**arguments)
    minimums = {"group_size": 2, "trained_layers": 1, "prompts_per_update": 1, "ahead": 0}
    for name, least in minimums.items():
        if arguments[name] < least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")

    if role == "all":
        play_all(options)
    else:
        play(role, options)


if __name__ == "__main__":
    main()
