"""Environments that run elsewhere, stepped by a policy that stays in the trainer."""

from rl_transport._objects.envs import status  # noqa: F401  (registers itself)
from rl_transport._objects.envs.pool import EnvPool
from rl_transport._objects.envs.results import Step, Steps
from rl_transport._objects.envs.server import serve_env

__all__ = ["EnvPool", "Step", "Steps", "serve_env"]
