"""Replay buffers: items that are sampled again and again until they are evicted."""

from rl_transport._objects.replay.buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]
