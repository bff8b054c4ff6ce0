"""Carries reinforcement-learning rollouts to trainers, and weights back, over Redis."""

from rl_transport._archive import archive, load
from rl_transport._codec import dumps, loads, register_type
from rl_transport._collate import Packed, collate, pack
from rl_transport._connect import connect
from rl_transport._envs import EnvPool, Step, serve_env
from rl_transport._episodes import RolloutPublisher, TrainerFetcher
from rl_transport._errors import (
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
from rl_transport._items import Batch, Item
from rl_transport._observe import Observer, flat_stats
from rl_transport._queue import Queue
from rl_transport._replay import ReplayBuffer
from rl_transport._run.run import Run
from rl_transport._server.local import LocalServer, local_server
from rl_transport._table import Table
from rl_transport._trajectories import TrajectoryBuffer
from rl_transport._weights import Weights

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
    "RolloutPublisher",
    "Run",
    "Step",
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
