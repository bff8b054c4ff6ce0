"""The language models whose weights are measured. As a program, it downloads SmolLM2-135M."""

from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parents[2] / ".tools" / "models" / "SmolLM2-135M"
LARGE = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 12,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
}
"""Llama 3.2 1B's shapes with fewer layers, which makes 2 GB. The embedding alone has 525 MB."""


def language_model(is_large: bool, dtype: Any, *, is_trained: bool) -> Any:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    if is_trained and not is_large:
        return transformers.AutoModelForCausalLM.from_pretrained(FOLDER, dtype=dtype)
    config = transformers.AutoConfig.from_pretrained(FOLDER, **(LARGE if is_large else {}))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.to_empty(device="cpu").tie_weights()
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.02) if is_trained else parameter.data.zero_()
    return model


def download() -> None:
    import huggingface_hub

    if not (FOLDER / "model.safetensors").exists():
        patterns = ["*.json", "*.txt", "model.safetensors"]
        huggingface_hub.snapshot_download(
            "HuggingFaceTB/SmolLM2-135M", local_dir=FOLDER, allow_patterns=patterns
        )


if __name__ == "__main__":
    download()
