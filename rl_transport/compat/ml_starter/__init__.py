"""ml-starter's environment workers and pools. docs/migration/ml-starter.md has the differences."""

from rl_transport.compat._host import patch
from rl_transport.compat._site import Site
from rl_transport.compat.ml_starter._workers import (
    AsyncEnvironmentWorker,
    AsyncWorkerPool,
    BaseEnvironmentWorker,
    SyncEnvironmentWorker,
    SyncWorkerPool,
    Terminated,
    Verbatim,
    WorkerPool,
    cast_worker_mode,
    clear_queue,
    get_worker_pool,
    installation,
    serve,
)

__all__ = [
    "AsyncEnvironmentWorker",
    "AsyncWorkerPool",
    "BaseEnvironmentWorker",
    "SyncEnvironmentWorker",
    "SyncWorkerPool",
    "Terminated",
    "Verbatim",
    "WorkerPool",
    "cast_worker_mode",
    "clear_queue",
    "get_worker_pool",
    "install",
    "serve",
]


def install(
    url: str | None = None,
    run: str | None = None,
    allow_pickle: bool = False,
    *,
    heartbeat_timeout: float = 30.0,
) -> None:
    """Make `ml.tasks.environments.worker` use these workers and pools."""
    installation.site = Site(url, run, allow_pickle, heartbeat_timeout)
    patch(
        "ml.tasks.environments.worker",
        BaseEnvironmentWorker=BaseEnvironmentWorker,
        SyncEnvironmentWorker=SyncEnvironmentWorker,
        AsyncEnvironmentWorker=AsyncEnvironmentWorker,
        WorkerPool=WorkerPool,
        SyncWorkerPool=SyncWorkerPool,
        AsyncWorkerPool=AsyncWorkerPool,
        get_worker_pool=get_worker_pool,
    )
