"""Where a storage lives: its run, its name in it, and its path."""

import os
import sys
from typing import Any

from rl_transport.compat._site import Installation

installation = Installation()
budget: dict[str, Any] = {}


def object_name(kind: str, storage_config: Any) -> str:
    """The name that the host's actor would have had, within its Ray namespace."""
    namespace = getattr(storage_config, "ray_namespace", None)
    ray = sys.modules.get("ray")
    if not namespace and ray is not None and ray.is_initialized():
        namespace = ray.get_runtime_context().namespace
    name = f"{kind}-{storage_config.name}"
    return f"{namespace}/{name}" if namespace else name


def default_path(storage_config: Any, config: Any, suffix: str) -> str:
    if getattr(config, "cache_dir", None) is None:
        raise ValueError(
            f"storage {storage_config.name!r} needs a path, or a cache_dir to put it in"
        )
    return os.path.join(config.cache_dir, f"{storage_config.name}{suffix}")
