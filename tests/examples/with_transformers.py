"""The GRPO example with its real model. `scripts/grpo --test` runs these, in about ten minutes."""

import json
import os
import re
import signal

import pytest
import torch

import rl_transport as rt
from scripts.examples import grpo
from tests.commands import ROOT, launch
from tests.support import eventually

__all__ = ["launch"]


def test_packed_and_padded_batches_give_the_same_loss_and_gradients():
    options = grpo.Options(clip=10.0)
    (model, trained), generator = grpo.load_model(options), torch.Generator().manual_seed(0)
    rows = []
    for number, length in enumerate([3, 40, 7, 1, 19, 64, 5, 12]):
        prompt, response = (torch.randint(100, 5000, [n], generator=generator) for n in (9, length))
        old = {"log_probs": torch.full([length], -8.0), "advantage": number - 3.5}
        rows.append(grpo.by_token({"prompt": prompt, "response": response, **old}))

    padded, lengths = rt.collate(rows)
    mask = torch.arange(padded["tokens"].shape[1]) < lengths["tokens"][:, None]
    logits = model(padded["tokens"], attention_mask=mask, use_cache=False).logits
    log_probs = logits.log_softmax(2).gather(2, padded["targets"][..., None])[..., 0]
    ratios, advantage = (log_probs - padded["log_probs"]).exp(), padded["advantage"]
    gains = torch.min(ratios * advantage, ratios.clamp(max=11) * advantage)
    expected = -gains[padded["is_target"]].sum()

    parts = rt.pack(rows, max_tokens=96, multiple_of=8)
    found = sum(grpo.summed_loss(model, packed, options) for packed in parts)
    print(f"padded {expected:.6f}, packed {found:.6f} in {len(parts)} micro-batches")
    assert len(parts) == 3 and found.item() == pytest.approx(expected.item(), rel=1e-4)
    gradients = (torch.autograd.grad(loss, [*trained.parameters()]) for loss in (found, expected))
    for own, other in zip(*gradients, strict=True):
        assert (own - other).norm() <= 1e-3 * other.norm()


@pytest.mark.timeout(1800)
def test_it_learns_each_prompt_once_though_every_role_is_killed(
    launch, server, join, run_name, tmp_path
):
    options = ["--checkpoints", tmp_path / "saved", "--via", "redis"]
    where = {"RL_TRANSPORT_URL": server.url, "RL_TRANSPORT_RUN": run_name}
    command, run = launch(ROOT / "scripts" / "grpo", *options, **where), join()

    def kill(role):
        members = eventually(
            lambda: [
                m for m in run.status()["members"] if (m["role"], m["state"]) == (role, "alive")
            ],
            timeout=300,
        )
        assert members[-1]["pid"] in command.family()
        os.kill(members[-1]["pid"], signal.SIGKILL)

    for version, role in [
        (2, "feeder"),
        (4, "reward"),
        (8, "trainer"),
        (12, "rollout"),
        (18, "trainer"),
    ]:
        command.until(f"[trainer] v{version}: ", timeout=600)
        kill(role)
    command.process.wait(1200)
    print(output := command.ends())

    # After a resume a version's number is used again, and its last line is the one that counts.
    updates = dict(re.findall(r"v(\d+): .* prompts (\[.*\])", output))
    trained = [prompt for prompts in updates.values() for prompt in json.loads(prompts)]
    dropped = set(map(int, re.findall(r"dropped prompt (\d+)", output)))
    assert sorted([*trained, *dropped - set(trained)]) == list(range(grpo.Options.prompts))
    lags = [int(lag) for pair in re.findall(r"lag (-?\d+) to (-?\d+)", output) for lag in pair]
    assert min(lags) >= 0 and max(lags) <= grpo.Options.max_lag
    rewards = [float(each) for each in re.findall(r"held-out reward (\S+)", output)]
    assert len(rewards) == 4 and rewards[-1] > rewards[0] + 0.2
    stats = rt.Table(run, "samples").stats()
    redone = stats["redone"] // grpo.Options.group_size
    print(f"trained on {len(trained)} prompts, and rolled out {redone} again")
    assert redone and stats["consumed"] == len(trained) * grpo.Options.group_size
