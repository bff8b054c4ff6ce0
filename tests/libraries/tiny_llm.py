"""A random language model of a few characters, and a worker that generates with it."""

import hashlib
import os
import signal

import tokenizers
import torch
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import rl_transport as rt
from rl_transport.trl import serve_rollouts

VOCABULARY = ["<pad>", "<eos>", *"0123abcdefghij:"]
PAD, EOS, LENGTH = 0, 1, 6


def tokenizer():
    characters = tokenizers.models.BPE({text: at for at, text in enumerate(VOCABULARY)}, [])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(characters),
        pad_token="<pad>",
        eos_token="<eos>",
        chat_template="{{ messages[0].content }}{% if add_generation_prompt %}:{% endif %}",
    )


def language_model(seed=0, *, lora=False):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    tokens = {"vocab_size": len(VOCABULARY), "pad_token_id": PAD, "eos_token_id": EOS}
    config = LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes, **tokens)
    model = LlamaForCausalLM(config)
    if not lora:
        return model
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(os.getpid())  # Only the base model is the same everywhere.
    return get_peft_model(model, LoraConfig(r=2, target_modules=["v_proj"], task_type="CAUSAL_LM"))


def fingerprint(model):
    return hashlib.sha1(
        b"".join(p.detach().numpy().tobytes() for p in model.parameters())
    ).hexdigest()


def sample(model, prompts):
    """The prompts have one length. Further fields tell the rewards who has generated, and how."""
    ids, logprobs = torch.tensor(prompts), []
    for _ in range(LENGTH):
        choice = torch.distributions.Categorical(logits=model(ids).logits[:, -1])
        ids = torch.cat([ids, (token := choice.sample())[:, None]], 1)
        logprobs.append(choice.log_prob(token))
    completions = [row[-LENGTH:] for row in ids.tolist()]
    ends = [row.index(EOS) + 1 if EOS in row else LENGTH for row in completions]
    return {
        "completion_ids": [row[:end] for row, end in zip(completions, ends, strict=True)],
        "logprobs": [row[:end] for row, end in zip(torch.stack(logprobs, 1), ends, strict=True)],
        "asked": prompts,
        "weights": [fingerprint(model)] * len(prompts),
        "worker": [os.getpid()] * len(prompts),
    }


def work(pipe, url, name, lora=False, lives=None):
    """With `lives`, it is killed in the middle of the batch after that many."""
    model, batches = language_model(0 if lora else os.getpid(), lora=lora), []

    def generate(prompts):
        if len(batches) == lives:
            os.kill(os.getpid(), signal.SIGKILL)
        batches.append(len(prompts))
        return sample(model, prompts)

    with rt.connect(url, name) as run:
        pipe.send("ready")
        serve_rollouts(run, model, generate, batch_size=4)
