"""Environments that run elsewhere, stepped by a policy that stays in the trainer."""

from rl_transport._objects.envs import status  # noqa: F401  (registers itself)
from rl_transport._objects.envs.pool import EnvPool
from rl_transport._objects.envs.server import serve_env
from rl_transport._objects.envs.tracker import Step

__all__ = ["EnvPool", "Step", "serve_env"]
