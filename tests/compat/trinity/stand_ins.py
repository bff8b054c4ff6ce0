"""Stand-ins for Trinity-RFT's experiences and configuration. tests/hosts has the real ones."""

import dataclasses
from types import SimpleNamespace

import numpy as np

import rl_transport as rt


@dataclasses.dataclass
class StandInExperience:
    prompt_text: str
    info: dict
    reward: float | None = 1.0
    response_text: str = "réponse"
    tokens: np.ndarray = dataclasses.field(default_factory=lambda: np.arange(4), compare=False)

    def to_dict(self):
        return {"prompt_text": self.prompt_text, "response_text": self.response_text}

    serialize_many = staticmethod(rt.dumps)
    deserialize_many = staticmethod(rt.loads)


rt.register_type(StandInExperience, "StandInExperience")


def group(names, version=0, **fields):
    """One experience for each letter."""
    return [
        StandInExperience(name, {"model_version": version, "use_count": 0}, **fields)
        for name in names
    ]


def letters(experiences):
    return "".join(experience.prompt_text for experience in experiences)


def stand_in_storage_config(**fields):
    defaults = {
        "name": "buffer",
        "path": None,
        "ray_namespace": None,
        "wrap_in_ray": True,
        "capacity": 100,
        "max_read_timeout": 30,
        "use_priority_queue": False,
        "reuse_cooldown_time": None,
        "replay_buffer_kwargs": {"priority_fn": "linear_decay", "decay": 0.1},
        "replay_buffer": None,
    }
    return SimpleNamespace(**{**defaults, **fields})


def stand_in_buffer_config(cache_dir, train_batch_size=4):
    return SimpleNamespace(
        cache_dir=cache_dir and str(cache_dir),
        train_batch_size=train_batch_size,
        max_retry_times=3,
        max_retry_interval=0.1,
    )
