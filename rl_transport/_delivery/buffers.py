"""What both kinds of buffer share: priorities, and the settings that weigh and pace draws."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_transport._base.arguments import real, several
from rl_transport._run.settings import Setting, optional
from rl_transport._values.containers import is_tensor

MAX_PRIORITY = 1e30

SETTINGS = {
    "exponent": Setting(1.0, functools.partial(real, high=8), shapes_data=True),
    "samples_per_insert": Setting(None, optional(functools.partial(real, low=1e-6, high=1e6))),
    "slack": Setting(None, optional(functools.partial(real, high=1e12))),
}


def priorities_of(values: Any, count: int) -> NDArray[np.float64]:
    values = values.detach().cpu().double().numpy() if is_tensor(values) else values
    is_array = isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "fiu"
    if not (
        is_array and values.min(initial=0) >= 0 and float(values.max(initial=0)) <= MAX_PRIORITY
    ):
        listed = several("priorities", values.tolist() if hasattr(values, "tolist") else values)
        values = [real("a priority", value, high=MAX_PRIORITY) for value in listed]
    if len(values) != count:
        raise ValueError(f"there are {len(values)} priorities for {count} items")
    return np.array(values, np.float64)
