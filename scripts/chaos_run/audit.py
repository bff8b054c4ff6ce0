"""What the drained run says of itself, and what it leaves behind."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from unittest import mock

import rl_transport as rt
from scripts.chaos_run import deltas, trajectories
from scripts.chaos_run.client import Client
from scripts.chaos_run.crew import Clock
from scripts.chaos_run.history import OTHER_HOST, SERVICE, History
from scripts.chaos_run.roles import open_objects, publish, read_weights
from scripts.chaos_run.server import LAUNCHED_RUN, RUN, Server

T = TypeVar("T")

_SWEEP_SECONDS = 20.0
_HOLDS_SOMETHING = re.compile(
    r":chunk:|:holds:|:(payloads|areas|garbage|doomed|leases|marks|facts|index|pins|limbo|reads)$"
    r"|:draft:|:(uploads|upload_uses|open_drafts)$|:table:[^:]*:(versions|redone|leased_at:.*)$"
    r"|:service:[^:]*:(requests:.*|replies:.*|servers|silent)$"
)


def _once_gone(clock: Clock, find: Callable[[], list[T]]) -> list[T]:
    limit = clock.now + _SWEEP_SECONDS
    while (found := find()) and clock.now < limit:
        for _ in range(10):
            clock.tick()
    return found


def audit(server: Server, shm: Path, client: Client, clock: Clock, history: History) -> None:
    keys = server.keys

    def files() -> list[str]:
        return [path.name for path in shm.iterdir()]

    def others_alive() -> list[dict[str, object]]:
        return [member for member in run.status()["members"] if member["state"] == "alive"][1:]

    with rt.connect(server.url, LAUNCHED_RUN) as run:
        run.delete()
    with rt.connect(server.url, RUN) as run:
        if _once_gone(clock, others_alive):
            history.hangs.append("a member whose process has ended still counts as alive")
        handles = open_objects(run)
        read_weights(client, handles["weights"])
        deltas.read(client, handles[deltas.NAME], deltas.new_model())
        # Small versions take the place of those that have payloads.
        for stream in ("weights", deltas.NAME) * 2:
            publish(client, handles[stream], 1, stream)
        trajectories.read(client, handles[trajectories.NAME])
        handles[trajectories.NAME].clear()
        history.stats = {stream: handle.stats() for stream, handle in handles.items()}
        history.stats[SERVICE] = rt.Service(run, SERVICE).stats()
    # What the killed leave on a host is removed by the next process there.
    remote = shm.parent / OTHER_HOST
    with mock.patch.dict(os.environ, RL_TRANSPORT_SHM_DIR=str(remote)), rt.connect(server.url, RUN):
        left = _once_gone(clock, lambda: os.listdir(remote))
        history.leftovers += [f"on the other host: {name}" for name in left]
    with rt.connect(server.url, RUN) as run:  # a member that holds nothing itself
        left = _once_gone(clock, lambda: [*filter(_HOLDS_SOMETHING.search, keys()), *files()])
        history.leftovers += [f"after draining: {name}" for name in left]
        run.delete()
    history.leftovers += [f"after delete: {name}" for name in keys() + files()]
