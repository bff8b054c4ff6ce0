"""MindSpeed-RL's TransferDock and TransferQueue. docs/migration/mindspeed.md has the differences.

Using it needs torch and tensordict, as the host does.
"""

from rl_transport.compat._host import patch
from rl_transport.compat._site import Site
from rl_transport.compat.mindspeed._board import installation
from rl_transport.compat.mindspeed._dock import GRPOTransferDock, MMGRPOTransferDock, TransferDock
from rl_transport.compat.mindspeed._strategy import DataStrategy
from rl_transport.compat.mindspeed._topics import (
    TransferQueueClient,
    TransferQueueManager,
    get_transfer_queue_client,
)

__all__ = [
    "DataStrategy",
    "GRPOTransferDock",
    "MMGRPOTransferDock",
    "TransferDock",
    "TransferQueueClient",
    "TransferQueueManager",
    "get_transfer_queue_client",
    "install",
]


def install(
    url: str | None = None,
    run: str | None = None,
    allow_pickle: bool = False,
    *,
    timeout: float = 300,
    heartbeat_timeout: float = 30.0,
) -> None:
    """Make `mindspeed_rl` use these classes. Call it where the trainer is built, before that.

    Handles carry the address to the workers. `timeout` is how long a dock waits for rows that are
    asked for by index, unless it is given its own.
    """
    installation.site = Site(url, run, allow_pickle, heartbeat_timeout)
    installation.timeout = timeout
    docks, queue = "mindspeed_rl.trainer.utils", "mindspeed_rl.utils.transfer_queue"
    patch(f"{docks}.transfer_dock", TransferDock=TransferDock, GRPOTransferDock=GRPOTransferDock)
    patch(f"{docks}.mm_transfer_dock", MMGRPOTransferDock=MMGRPOTransferDock)
    patch(f"{docks}.data_strategy", DataStrategy=DataStrategy)
    patch(f"{queue}.tq_mgr", TransferQueueManager=TransferQueueManager)
    patch(f"{queue}.tq_client", get_transfer_queue_client=get_transfer_queue_client)
