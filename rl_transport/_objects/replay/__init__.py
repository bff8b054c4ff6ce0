"""Replay buffers: items that are sampled again and again until they are evicted."""

from rl_transport._objects.replay import status  # noqa: F401  (registers itself)
from rl_transport._objects.replay.buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]
