"""Generation in other processes for TRL's `GRPOTrainer`. Needs the `trl` extra."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

import rl_transport as rt
from rl_transport._base.arguments import integer

__all__ = ["RemoteRollouts", "serve_rollouts"]

# The second stage keeps a row stored until the rank that has asked for it has read it.
_STAGES = {"generate": ["request"], "train": ["rollout"]}


class RemoteRollouts:
    """A `rollout_func` that has `serve_rollouts` generate, always with the trainer's own weights.

    It publishes the weights under `name`, and passes prompts through a table of that name. Of a
    PEFT model, it publishes only what is trained. Every rank makes one.
    """

    def __init__(self, run: rt.Run, *, name: str = "rollouts") -> None:
        self._table = rt.Table(run, name, stages=_STAGES)
        self._run = run
        self._weights: rt.Weights | None = None

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        # The trainer's own method, so that templates and special tokens are as it expects them.
        prompt_ids, images = trainer._tokenize_prompts(prompts)
        if images is not None:
            raise ValueError(
                "RemoteRollouts sends prompts as token ids, so they cannot have images"
            )
        _refuse_shards(trainer)
        model, step = trainer.accelerator.unwrap_model(trainer.model), trainer.state.global_step
        is_adapter = hasattr(model, "peft_config")
        if trainer.accelerator.is_main_process:
            self._publish(_trained_part(model) if is_adapter else model.state_dict(), step)
        trainer.accelerator.wait_for_everyone()
        requests = [{"prompt_ids": ids, "is_adapter": is_adapter} for ids in prompt_ids]
        rollouts = self._rollouts_for(requests, step)
        output = {"prompt_ids": prompt_ids} | _fields_of(rollouts)
        _refuse_padding(output["completion_ids"], trainer)
        return output

    def _publish(self, state: Mapping[str, Any], step: int) -> None:
        """At every call, since loading a checkpoint changes the weights within a step."""
        if self._weights is None:
            self._table.clear()  # Nobody will read what an earlier trainer has asked for.
            self._weights = rt.Weights(self._run, self._table.name)
        self._weights.publish(state, version=step)

    def _rollouts_for(self, requests: list[Any], step: int) -> list[dict[str, Any]]:
        rows = self._table.allocate(len(requests))
        try:
            self._table.write(rows, {"request": requests})
            batch = self._table.read(rows, ["rollout"])
        except BaseException:
            with contextlib.suppress(rt.TransportError):
                self._table.drop(rows)
            raise
        self._table.complete("train", rows)
        if others := {item.version for item in batch} - {step}:
            raise rt.ConfigMismatch(
                f"the rollouts for step {step} come from the weights of step {others.pop()}; does "
                f"another trainer publish under the name {self._table.name!r}?"
            )
        return [row["rollout"] for row in batch.values]


def _trained_part(model: Any) -> dict[str, Any]:
    return {name: each.detach() for name, each in model.named_parameters() if each.requires_grad}


def _refuse_shards(trainer: Any) -> None:
    deepspeed = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    if trainer.is_fsdp_enabled or getattr(deepspeed, "zero_stage", 0) == 3:
        raise ValueError(
            "RemoteRollouts publishes the weights from the first rank, which under FSDP or ZeRO-3 "
            "has only a shard of them"
        )


def _fields_of(rollouts: list[dict[str, Any]]) -> dict[str, Any]:
    names = rollouts[0].keys()
    for rollout in rollouts:
        if rollout.keys() != names:
            raise ValueError(f"generate has returned {list(names)}, but also {list(rollout)}")
    return {"logprobs": None} | {name: [rollout[name] for rollout in rollouts] for name in names}


def _refuse_padding(completions: list[list[int]], trainer: Any) -> None:
    """TRL would train on the padding, as if the model had chosen it."""
    pad = trainer._tokenizer.pad_token_id
    for ids in completions:
        for token, following in zip(ids[-2::-1], ids[:0:-1], strict=True):
            if following != pad:
                break
            if token in trainer.eos_token_ids:
                raise ValueError(
                    "generate has returned a padded completion; cut each after its end-of-sequence "
                    "token"
                )


def serve_rollouts(
    run: rt.Run,
    model: torch.nn.Module,
    generate: Callable[[list[list[int]]], Mapping[str, Any]],
    *,
    name: str = "rollouts",
    batch_size: int = 8,
) -> None:
    """Generate for a `RemoteRollouts`, and for each later one, until this process is ended.

    `model` is filled with the trainer's weights. `generate` gets up to `batch_size` prompts as
    token ids. It returns `completion_ids`, `logprobs` and any further fields, each with an entry
    for each prompt. `logprobs` may be None.
    """
    batch_size = integer("batch_size", batch_size, 1)
    if not isinstance(model, torch.nn.Module) or not callable(generate):
        raise TypeError("serve_rollouts takes a torch module, and then a function that generates")
    model.eval()
    with rt.Table(run, name, stages=_STAGES) as table, rt.Weights(run, name) as weights:
        for batch in table.batches("generate", batch_size, at_least=1):
            requests = [row["request"] for row in batch.values]
            # The trainer publishes before it asks, and not again until it has all its answers. So
            # the newest weights are the right ones, even if a resumed trainer repeats a label.
            weights.poll(into=model, strict=not requests[0]["is_adapter"])
            with torch.no_grad():
                output = generate([request["prompt_ids"] for request in requests])
            columns = {"rollout": _rollouts_in(output, len(requests))}
            # The trainer may have withdrawn these rows, or another worker may have got them.
            with contextlib.suppress(rt.LeaseLost, rt.Gone):
                table.write(batch.keys, columns, completes=batch, version=weights.version)


def _rollouts_in(output: Any, count: int) -> list[dict[str, Any]]:
    """What `generate` has returned, as a dict for each prompt."""
    if not isinstance(output, Mapping) or not {"completion_ids", "logprobs"} <= output.keys():
        raise ValueError("generate must return a dict with completion_ids and logprobs")
    rollouts: list[dict[str, Any]] = [{} for _ in range(count)]
    for name, entries in output.items():
        if name == "logprobs" and entries is None:
            continue
        if isinstance(entries, str) or not hasattr(entries, "__len__") or len(entries) != count:
            raise ValueError(f"generate's {name} must have an entry for each of {count} prompts")
        for rollout, entry in zip(rollouts, entries, strict=True):
            rollout[name] = entry.tolist() if hasattr(entry, "tolist") else entry
    for rollout in rollouts:
        if not (length := len(rollout["completion_ids"])):
            raise ValueError("generate has returned an empty completion")
        for name in ("logprobs", "env_mask"):
            if name in rollout and len(rollout[name]) != length:
                raise ValueError(f"generate's {name} must have an entry for each completion token")
    return rollouts
