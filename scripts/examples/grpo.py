"""Asynchronous GRPO teaches a small language model to finish "The sum of 3 and 4 is" with " 7."

    rl-transport launch \\
        --trainer "torchrun --standalone --nproc-per-node 2 --max-restarts 3 grpo.py trainer" \\
        --role feeder="python grpo.py feeder" \\
        --role rollout="python grpo.py rollout" \\
        --role reward="python grpo.py reward"

Any process may be killed, or the whole job. The same command resumes from the latest checkpoint, on
this server or a new one, and each prompt is still trained on exactly once, or dropped by name. Each
line that uses rl_transport ends in `# transport`.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import random
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import rl_transport as rt

# A stage gets a row once the columns that it needs have been written.
STAGES = {
    "rollout": ["prompt"],
    "reward": ["text", "answer"],
    "train": ["prompt", "response", "log_probs", "reward", "advantage"],
}
SUMS = [(a, b) for a in range(10) for b in range(10)]
random.Random(0).shuffle(SUMS)
HELD_OUT, TRAINING = SUMS[:20], SUMS[20:]
WORDINGS = ["The sum of {} and {} is", "If you add {} and {} together, the sum is"]


@dataclass
class Options:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a name on the hub, or a directory
    checkpoints: str = "checkpoints/grpo"  # training resumes from what it finds here
    device: str = "cpu"
    via: str = "auto"  # "redis" sends deltas even while all processes are on one host

    prompts: int = 200
    group_size: int = 8  # responses to each prompt
    response_tokens: int = 4
    groups_in_flight: int = 10  # this keeps the rollouts from running far ahead
    max_lag: int = 2  # in versions; an older group is rolled out again
    lease_timeout: float = 120.0  # a worker that hangs loses its group after this long
    batch_tokens: int = 256  # for each rank
    micro_batch_tokens: int = 160
    trained_layers: int = 4  # counted from the top; the rest of the model is frozen
    learning_rate: float = 2e-4
    clip: float = 0.2
    checkpoint_every: int = 5


def open_table(run: rt.Run, options: Options, **reader: Any) -> rt.Table:
    return rt.Table(  # transport
        run,
        "samples",
        stages=STAGES,
        group_size=options.group_size,
        max_rows=options.groups_in_flight * options.group_size,
        lease_timeout={"rollout": options.lease_timeout, "reward": options.lease_timeout},
        **reader,
    )


def load_tokenizer(options: Options) -> Any:
    import transformers  # here, because the reward process needs none of it

    return transformers.AutoTokenizer.from_pretrained(options.model)


def load_model(options: Options) -> tuple[Any, nn.ModuleList]:
    """The model, and the part of it that is trained."""
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.to(options.device).requires_grad_(False)
    layers = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    return model, layers[-options.trained_layers :].requires_grad_(True)


# The feeder


def feed(run: rt.Run, options: Options) -> None:
    """It always starts from the first prompt. The table passes over those that are done."""
    tokenizer, table = load_tokenizer(options), open_table(run, options)
    for index in range(options.prompts):
        a, b = TRAINING[index % len(TRAINING)]
        text = random.Random(index).choice(WORDINGS).format(a, b)
        cells = {"prompt": [torch.tensor(tokenizer.encode(text))], "answer": [a + b]}
        table.add_groups([index], shared=cells)  # transport
    table.finish()  # transport


# The rollout processes


def sample(tokenizer: Any, model: Any, prompt: Tensor, options: Options) -> dict[str, list[Any]]:
    """A group of responses to one prompt, each cut off after its full stop."""
    prompts = prompt.expand(options.group_size, -1)
    ends = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids(".")]
    output = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=options.response_tokens,
        do_sample=True,
        top_k=0,
        eos_token_id=ends,
        pad_token_id=ends[0],
        output_scores=True,
        return_dict_in_generate=True,
    )
    log_probs = model.compute_transition_scores(
        output.sequences, output.scores, normalize_logits=True
    )
    responses = output.sequences[:, len(prompt) :]
    kept = torch.isin(responses, responses.new_tensor(ends)).cumsum(1).cumsum(1) <= 1
    return {
        "response": [row[keep] for row, keep in zip(responses, kept, strict=True)],
        "log_probs": [row[keep] for row, keep in zip(log_probs, kept, strict=True)],
        "text": tokenizer.batch_decode(responses, skip_special_tokens=True),
    }


def roll_out(run: rt.Run, options: Options) -> None:
    tokenizer, (model, trained) = load_tokenizer(options), load_model(options)
    table, weights = open_table(run, options), rt.Weights(run)  # transport
    weights.latest(into=trained)  # transport
    for group in table.batches("rollout", options.group_size, device=options.device):  # transport
        weights.poll(into=trained)  # transport
        columns = sample(tokenizer, model, group.values[0]["prompt"], options)
        with contextlib.suppress(rt.LeaseLost):  # somebody else has been given the group
            table.write(group.keys, columns, completes=group, version=weights.version)  # transport


# The reward process


def reward(text: str, answer: int) -> float:
    """1 for the right number and a full stop, and a little for a wrong one in that form."""
    match = re.fullmatch(r" (\d+)\.", text)
    if match is None:
        return 0.0
    return 1.0 if match[1] == str(answer) else 0.1


def advantages(rewards: list[float]) -> list[float]:
    """Each reward, standardised within its group. This is what spares GRPO a critic."""
    mean, spread = fmean(rewards), stdev(rewards)
    return [(each - mean) / spread for each in rewards]


def score(run: rt.Run, options: Options) -> None:
    table = open_table(run, options)
    for group in table.batches("reward", options.group_size):  # transport
        rewards = [reward(row["text"], row["answer"]) for row in group.values]
        with contextlib.suppress(rt.LeaseLost):
            if len(set(rewards)) == 1:  # such a group has no advantage, so it teaches nothing
                print(f"dropped prompt {group.keys[0] // options.group_size}", flush=True)
                table.drop(group.keys)  # transport
                group.ack()  # transport
            else:
                columns = {"reward": rewards, "advantage": advantages(rewards)}
                table.write(group.keys, columns, completes=group)  # transport


# The trainer's ranks


def by_token(row: dict[str, Any]) -> dict[str, Tensor]:
    """A row as arrays of one length. Each position has what belongs to the token after it."""
    prompt, response = row["prompt"], row["response"]

    def aligned(values: Tensor) -> Tensor:
        return nn.functional.pad(values, (len(prompt) - 1, 1))

    return {
        "tokens": torch.cat([prompt, response]),
        "targets": aligned(response),
        "is_target": aligned(torch.ones_like(response, dtype=torch.bool)),
        "log_probs": aligned(row["log_probs"]),
        "advantage": aligned(torch.full_like(row["log_probs"], row["advantage"])),
    }


def target_log_probs(model: Any, packed: rt.Packed) -> Tensor:
    """transformers sees from the positions where each row starts, and keeps attention within it."""
    data = packed.data
    places = data["is_target"].nonzero()[:, 0]
    inputs = {"input_ids": data["tokens"][None], "position_ids": packed.position_ids[None]}
    logits = model(**inputs, logits_to_keep=places, use_cache=False).logits[0]
    return logits.log_softmax(1).gather(1, data["targets"][places, None])[:, 0]


def summed_loss(model: Any, packed: rt.Packed, options: Options) -> Tensor:
    """The clipped objective, summed over the responses' tokens."""
    data, is_target = packed.data, packed.data["is_target"]
    ratios = (target_log_probs(model, packed) - data["log_probs"][is_target]).exp()
    clipped, advantage = (
        ratios.clamp(1 - options.clip, 1 + options.clip),
        data["advantage"][is_target],
    )
    return -torch.min(ratios * advantage, clipped * advantage).sum()


def backward(model: Any, batch: rt.Batch, options: Options) -> None:
    rows = [by_token(item.value) for item in batch if not item.is_filler]
    parts = rt.pack(rows, max_tokens=options.micro_batch_tokens)  # transport
    # FSDP needs as many passes on every rank, so one with fewer adds some that count for nothing.
    passes = torch.tensor(len(parts), device=options.device)
    dist.all_reduce(passes, dist.ReduceOp.MAX)
    idle = rt.pack([by_token(batch[0].value)]) * (int(passes) - len(parts))  # transport
    # FSDP averages over the ranks, and we want the mean over all their tokens.
    scale = dist.get_world_size() / batch.total_tokens["response"]  # transport
    for number, packed in enumerate(parts + idle):
        (summed_loss(model, packed, options) * scale * (number < len(parts))).backward()


@torch.no_grad()
def held_out_reward(tokenizer: Any, model: Any, options: Options) -> float:
    """The chance of earning the whole reward, on sums that are never trained on."""
    rows = []
    for a, b in HELD_OUT:
        prompt, response = (
            torch.tensor(tokenizer.encode(text), device=options.device)
            for text in (WORDINGS[0].format(a, b), f" {a + b}.")
        )
        unused = {"log_probs": response.float(), "advantage": 0.0}
        rows.append(by_token({"prompt": prompt, "response": response, **unused}))
    (packed,) = rt.pack(rows)  # transport
    of_rows = target_log_probs(model, packed).split([int(row["is_target"].sum()) for row in rows])
    return fmean(float(each.sum().exp()) for each in of_rows)


def transfer(action: str, trained: nn.Module, optimizer: Any, directory: Path) -> None:
    """Save or load every rank's shards."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    parameters, moments = get_state_dict(trained, optimizer)
    getattr(dcp, action)({"model": parameters, "optimizer": moments}, checkpoint_id=directory)
    if action == "load":
        set_state_dict(trained, optimizer, model_state_dict=parameters, optim_state_dict=moments)


def last_progress(options: Options) -> dict[str, Any]:
    """The latest checkpoint's version, and its place in the table."""
    path = Path(options.checkpoints, "progress.json")
    return json.loads(path.read_text()) if path.exists() else {"version": 0, "table": {}}


def save(progress: dict[str, Any], trained: nn.Module, optimizer: Any, options: Options) -> None:
    """The checkpoint counts from the moment at which progress.json names it."""
    folder = Path(options.checkpoints)
    if (before := last_progress(options)["version"]) == progress["version"]:
        return
    transfer("save", trained, optimizer, folder / f"v{progress['version']}")
    if dist.get_rank() == 0:
        (folder / "progress.new").write_text(json.dumps(progress))
        (folder / "progress.new").replace(folder / "progress.json")
        shutil.rmtree(folder / f"v{before}", ignore_errors=True)
    dist.barrier()


def train(run: rt.Run, options: Options) -> None:
    from torch.distributed.fsdp import fully_shard

    rank, world_size = dist.get_rank(), dist.get_world_size()
    tokenizer, (model, trained) = load_tokenizer(options), load_model(options)
    mesh = dist.device_mesh.init_device_mesh(options.device, (world_size,))
    for layer in trained:
        fully_shard(layer, mesh=mesh)
    optimizer = torch.optim.Adam(trained.parameters(), options.learning_rate)
    ranks = {"rank": rank, "world_size": world_size}
    table = open_table(run, options, reader="trainer", **ranks)
    weights = rt.Weights(run, delta=True, via=options.via, **ranks)  # transport

    def say(text: str) -> None:
        if rank == 0:
            print(text, flush=True)

    def publish() -> None:
        shards = ((name, each.bfloat16()) for name, each in trained.state_dict().items())
        weights.publish(shards, version=version)  # transport

    def checkpoint() -> None:
        state = table.state_dict()  # transport
        save({"version": version, "table": state}, trained, optimizer, options)
        table.commit(state)  # transport

    progress = last_progress(options)
    if version := progress["version"]:
        transfer("load", trained, optimizer, Path(options.checkpoints, f"v{version}"))
    # This comes first, so that a new server has passed over the trained prompts before any rollout.
    table.load_state_dict(progress["table"])  # transport
    publish()
    # Weights newer than the checkpoint are abandoned. `max_version` below sends back what they have
    # produced. When only the ranks have restarted, this takes away the rollouts that are under way.
    table.reissue(table.rows(), stage="rollout")  # transport
    say(f"v{version}: held-out reward {held_out_reward(tokenizer, model, options):.3f}")

    started = time.monotonic()
    while True:
        try:
            batch = table.take(  # transport
                "train",
                options.groups_in_flight * options.group_size,
                max_tokens=options.batch_tokens,
                token_columns=["prompt", "response"],
                min_version=version - options.max_lag,
                max_version=version,
                redo="rollout",
                pad=True,
                device=options.device,
            )
        except rt.Finished:
            break
        with batch:  # transport
            optimizer.zero_grad()
            backward(model, batch, options)
            nn.utils.clip_grad_norm_(trained.parameters(), 1.0)
            optimizer.step()

        own = [(i.key, version - i.version, i.value["reward"]) for i in batch if not i.is_filler]
        dist.all_gather_object(shares := [None] * world_size, own)
        keys, lags, rewards = zip(*(row for share in shares for row in share), strict=True)
        prompts = sorted({key // options.group_size for key in keys})
        version += 1
        publish()
        say(
            f"v{version}: {time.monotonic() - started:.0f} s, reward {fmean(rewards):.2f}, "
            f"{sum(batch.total_tokens.values())} tokens, lag {min(lags)} to {max(lags)}, "
            f"prompts {prompts}"
        )
        if version % options.checkpoint_every == 0:
            checkpoint()

    say(f"v{version}: held-out reward {held_out_reward(tokenizer, model, options):.3f}")
    checkpoint()


ROLES = {"trainer": train, "feeder": feed, "reward": score, "rollout": roll_out}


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

    if role == "trainer":
        gpu = None
        if options.device == "cuda":
            torch.cuda.set_device(gpu := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        # torchrun keeps its store over a restart, and the dead ranks' addresses are still in it.
        store, rank, world_size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
        ranks = {"rank": rank, "world_size": world_size}
        dist.init_process_group("nccl" if gpu else "gloo", store=store, device_id=gpu, **ranks)
    with rt.connect() as run:  # transport
        ROLES[role](run, options)
    if role == "trainer":
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
