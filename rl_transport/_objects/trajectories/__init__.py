"""Replay of trajectories: Redis keeps a log of steps, and each learner samples its own copy."""

from rl_transport._objects.trajectories import status  # noqa: F401  (registers itself)
from rl_transport._objects.trajectories.buffer import TrajectoryBuffer

__all__ = ["TrajectoryBuffer"]
