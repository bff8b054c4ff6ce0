"""Replay of trajectories: Redis keeps a log of steps, and each learner samples its own copy."""

from rl_transport._objects.trajectories.buffer import TrajectoryBuffer

__all__ = ["TrajectoryBuffer"]
