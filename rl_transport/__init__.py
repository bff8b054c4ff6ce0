"""Carries reinforcement-learning rollouts to trainers, and weights back, over Redis."""

from rl_transport._base.errors import (
    CodecError,
    ConfigMismatch,
    Finished,
    Full,
    Gone,
    LeaseLost,
    Timeout,
    TransportError,
    Unavailable,
    WorkerFailed,
)
from rl_transport._connect import connect
from rl_transport._objects.envs import EnvPool, Step, Steps, serve_env
from rl_transport._objects.episodes import RolloutPublisher, TrainerFetcher
from rl_transport._objects.queue import Queue
from rl_transport._objects.replay import ReplayBuffer
from rl_transport._objects.service import Request, Requests, Service
from rl_transport._objects.table import Table
from rl_transport._objects.trajectories import TrajectoryBuffer
from rl_transport._objects.weights import Weights
from rl_transport._run.run import Run
from rl_transport._server.local import LocalServer, local_server
from rl_transport._tools.archive import archive, load
from rl_transport._tools.observe import Observer, flat_stats
from rl_transport._values.codec import dumps, loads, register_type
from rl_transport._values.collate import Packed, collate, pack
from rl_transport._values.items import Batch, Item

__all__ = [
    "Batch",
    "CodecError",
    "ConfigMismatch",
    "EnvPool",
    "Finished",
    "Full",
    "Gone",
    "Item",
    "LeaseLost",
    "LocalServer",
    "Observer",
    "Packed",
    "Queue",
    "ReplayBuffer",
    "Request",
    "Requests",
    "RolloutPublisher",
    "Run",
    "Service",
    "Step",
    "Steps",
    "Table",
    "Timeout",
    "TrainerFetcher",
    "TrajectoryBuffer",
    "TransportError",
    "Unavailable",
    "Weights",
    "WorkerFailed",
    "archive",
    "collate",
    "connect",
    "dumps",
    "flat_stats",
    "load",
    "loads",
    "local_server",
    "pack",
    "register_type",
    "serve_env",
]
