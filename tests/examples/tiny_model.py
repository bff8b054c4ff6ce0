"""A language model for the GRPO example that starts in a moment, and needs no transformers.

It is pretrained until it knows something of every sum. Like the real model, it then seldom answers
with the right number and a full stop.
"""

import re
from types import SimpleNamespace

import torch
from torch import nn

from scripts.examples.grpo import SUMS, WORDINGS

WINDOW, WIDTH = 10, 64


def words(text):
    return re.findall(r" ?\w+|[.,]", text)


NUMBERS = [f" {number}" for number in range(19)]
VOCABULARY = ["", ".", *NUMBERS, *sorted({*words(" ".join(WORDINGS)), "If"})]


class Tokenizer:
    eos_token_id = 0
    convert_tokens_to_ids = staticmethod(VOCABULARY.index)

    def __init__(self, options=None):
        pass

    def encode(self, text):
        return [VOCABULARY.index(word) for word in words(text)]

    def batch_decode(self, rows, skip_special_tokens):
        return ["".join(VOCABULARY[token] for token in row) for row in rows.tolist()]


class Model(nn.Module):
    """It sees the last few tokens of a row. Its methods are those that the example calls."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WINDOW * len(VOCABULARY), WIDTH)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, len(VOCABULARY))

    def forward(self, input_ids, position_ids, logits_to_keep, use_cache=False):
        back = torch.arange(WINDOW)
        tokens = input_ids[:, (logits_to_keep[:, None] - back).clamp(min=0)]
        is_in_row = back <= position_ids[:, logits_to_keep, None]
        hidden = self.embedding(tokens * is_in_row + back * len(VOCABULARY)).mean(2)
        for layer in self.layers:
            hidden = hidden + layer(hidden)
        return SimpleNamespace(logits=self.head(hidden))

    def next_logits(self, rows):
        positions = torch.arange(rows.shape[1])
        return self(rows, positions.expand_as(rows), positions[-1:]).logits[:, 0]

    @torch.no_grad()
    def generate(self, rows, max_new_tokens, eos_token_id, pad_token_id, **_):
        scores, has_ended = [], torch.zeros(len(rows), dtype=torch.bool)
        for _ in range(max_new_tokens):
            scores.append(self.next_logits(rows))
            tokens = scores[-1].softmax(1).multinomial(1)[:, 0].masked_fill(has_ended, pad_token_id)
            has_ended |= torch.isin(tokens, torch.tensor(eos_token_id))
            rows = torch.cat([rows, tokens[:, None]], 1)
        return SimpleNamespace(sequences=rows, scores=scores)

    def compute_transition_scores(self, sequences, scores, normalize_logits):
        log_probs = torch.stack(scores, 1).log_softmax(2)
        return log_probs.gather(2, sequences[:, -len(scores) :, None])[..., 0]


def pretrain(path):
    """Towards the right number half of the time, and then a full stop a quarter of the time."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, a pool of threads takes minutes over this
    torch.manual_seed(0)
    model, encode = Model(), Tokenizer().encode
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    one_hot = torch.eye(len(VOCABULARY))
    answers = torch.tensor([encode(f" {a + b}") for a, b in SUMS])
    numbers = (one_hot[answers[:, 0]] + one_hot[encode("".join(NUMBERS))].mean(0)) / 2
    endings = one_hot[encode(". and and and")].mean(0).expand_as(numbers)
    prompts = [torch.tensor([encode(text.format(*pair)) for pair in SUMS]) for text in WORDINGS]
    for _ in range(300):
        optimizer.zero_grad()
        for rows in prompts:
            answered = torch.cat([rows, numbers.multinomial(1)], 1)
            for text, target in (rows, numbers), (answered, endings):
                nn.functional.cross_entropy(model.next_logits(text), target).backward()
        optimizer.step()
    torch.set_num_threads(threads)
    torch.save(model.state_dict(), path)


def load(options):
    model = Model().requires_grad_(False)
    model.load_state_dict(torch.load(options.model))
    return model, model.layers.requires_grad_(True)
