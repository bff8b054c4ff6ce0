"""The GRPO example's arithmetic. with_transformers.py has the tests that need a model."""

import types

import pytest
import torch

import rl_transport as rt
from scripts.examples.grpo import Options, advantages, by_token, reward, summed_loss


@pytest.mark.parametrize(
    ("text", "expected"), [(" 7.", 1), (" 17.", 0.1), (" 7 +", 0), (" not 7.", 0), ("", 0)]
)
def test_only_the_right_number_with_a_full_stop_earns_the_whole_reward(text, expected):
    assert reward(text, 7) == expected


def test_advantages_compare_within_a_group():
    assert advantages([50, 30, 10]) == pytest.approx([1, 0, -1])


def test_the_loss_moves_only_the_logits_that_chose_a_response():
    def row(prompt, response, advantage):
        uniform = torch.full([len(response)], 1 / 5).log()
        tokens = {"prompt": torch.tensor(prompt), "response": torch.tensor(response)}
        return by_token({**tokens, "log_probs": uniform, "advantage": advantage})

    def model(logits_to_keep, **_):
        return types.SimpleNamespace(logits=logits[None, logits_to_keep])

    logits = torch.zeros(8, 5, requires_grad=True)
    (packed,) = rt.pack([row([1, 1, 1], [2], 1.0), row([1, 1], [3, 4], -1.0)])
    summed_loss(model, packed, Options()).backward()

    assert logits.grad.any(1).nonzero().flatten().tolist() == [2, 5, 6]
    assert logits.grad[2, 2] < 0 < logits.grad[5, 3] == logits.grad[6, 4]
