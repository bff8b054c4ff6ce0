"""The GRPO example's arithmetic. The whole example needs transformers and a model."""

import types

import pytest
import torch

from scripts.examples.grpo import Options, advantages, loss, reward


@pytest.mark.parametrize(
    ("text", "expected"),
    [(" 7.", 1), (" 7.\n", 1), (" 17.", 0.1), (" 7.5", 0), (" 7 +", 0), (" not 7.", 0), ("", 0)],
)
def test_only_the_right_number_with_a_full_stop_earns_the_whole_reward(text, expected):
    assert reward(text, 7) == expected


def test_advantages_compare_within_a_group_and_vanish_when_all_are_alike():
    found = advantages(torch.tensor([0, 1, 2, 0.1, 0.1, 0.1, 50, 30, 10]), 3)
    assert found.tolist() == pytest.approx([-1, 0, 1, 0, 0, 0, 1, 0, -1], abs=1e-3)


def test_the_loss_moves_only_the_logits_that_chose_a_response():
    def row(prompt, response, reward):
        uniform = torch.full([len(response)], 1 / 5).log()
        tokens = {"prompt": torch.tensor(prompt), "response": torch.tensor(response)}
        return {**tokens, "log_probs": uniform, "reward": reward}

    logits = torch.zeros(2, 4, 5, requires_grad=True)
    rows = [row([1, 1, 1], [2], 1.0), row([1, 1], [3, 4], 0.0)]
    loss(
        lambda *_, **__: types.SimpleNamespace(logits=logits), rows, Options(group_size=2)
    ).backward()

    assert logits.grad.any(2).nonzero().tolist() == [[0, 2], [1, 1], [1, 2]]
    assert logits.grad[0, 2, 2] < 0 < logits.grad[1, 1, 3] == logits.grad[1, 2, 4]
