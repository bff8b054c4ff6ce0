"""The public face of looking from outside."""

import contextlib
from collections import Counter
from typing import Any

from rl_transport._base.arguments import integer, seconds
from rl_transport._base.errors import ConfigMismatch, Gone, TransportError
from rl_transport._objects.episodes.activity import ACTIVITIES
from rl_transport._run.conditions import is_silent
from rl_transport._run.object_status import objects_in
from rl_transport._run.status import run_status
from rl_transport._server import names
from rl_transport._server.address import parse_address
from rl_transport._server.server import Server
from rl_transport._tools.observe import checks, cuda, peek
from rl_transport._tools.observe.client import ObserverClient

_STATES = ("alive", "silent", "closed", "failed", "dead")


class Observer:
    """Looks at the runs on a server. It creates none, joins none and consumes nothing.

    `url` is as for `connect`. A call raises `Unavailable` when the server has been away for
    `timeout`, and `Gone` for a run, an object or an item that is not there.
    """

    def __init__(self, url: str | None = None, *, timeout: float = 3.0) -> None:
        self._server = Server(parse_address(url), seconds("timeout", timeout))

    def runs(self) -> list[str]:
        """The names of the server's runs, sorted. This scans its keys."""
        keys = {key for page in self._server.scan(names.RUN_KEY_PATTERN) for key in page}
        return sorted(name for name in map(names.run_of, keys) if name is not None)

    def status(self, run: str = "default") -> dict[str, Any]:
        """What `Run.status()` gives a member of that run."""
        return run_status(ObserverClient(self._server, run).checked(), run)

    def peek(
        self, run: str, name: str, key: int | None = None, *, kind: str | None = None
    ) -> dict[str, Any]:
        """The structure of one stored item of an object, read from its header alone.

        Without `key` it is the oldest item, or the newest weights. `kind` is needed only if
        objects of several kinds have that name. Nothing is unpickled, and no class is imported.
        """
        key = None if key is None else integer("key", key, -(2**53))
        return peek.peek(ObserverClient(self._server, run).checked(), name, key, kind)

    def check(self, run: str | None = None) -> list[dict[str, str]]:
        """Checks the server and this host, against the budgets of one run or of all.

        Each result has `check`, `level` (ok, warning or problem), `finding` and `fix`.
        """
        try:
            runs = self.runs()
            results = checks.of_server(self._server)
        except TransportError as error:
            return [checks.unreachable(error), checks.shared_memory(0), cuda.check()]
        epochs, statuses = {}, {}
        for name in dict.fromkeys(runs if run is None else [*runs, run]):
            # One that has gone meanwhile, or that a later version wrote, has nothing to add.
            with contextlib.suppress(*(() if name == run else (Gone, ConfigMismatch))):
                client = ObserverClient(self._server, name)
                epochs[client.epoch] = name
                if run in (None, name):
                    statuses[name] = run_status(client.checked(), name)
        return [
            *results,
            checks.memory(self._server, list(statuses.values())),
            checks.shared_memory(checks.budget(statuses.values())),
            *checks.leftovers(epochs, statuses),
            cuda.check(),
        ]

    def close(self) -> None:
        self._server.close()

    def __enter__(self) -> "Observer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Observer of {self._server.address}>"


def flat_stats(status: dict[str, Any]) -> dict[str, float]:
    """The numbers in a `Run.status()`, under names that TensorBoard and W&B take as they are.

    They are `<kind>/<name>/<key of stats()>`, `members/<state>` and `workers/<activity>`, and
    `weights/<name>/max_lag`: how many versions the living reader furthest behind lacks.
    """
    states = Counter("silent" if is_silent(each) else each["state"] for each in status["members"])
    activities = Counter(worker["activity"] for worker in status["workers"])
    flat: dict[str, float] = {f"members/{state}": states[state] for state in _STATES}
    flat.update((f"workers/{activity}", activities[activity]) for activity in ACTIVITIES)
    for each in objects_in(status):
        for key, value in each.flat_stats().items():
            flat[f"{each.kind}/{each.name}/{key}"] = value
    return flat
