"""The public face of a run."""

import functools
from collections.abc import Callable
from types import TracebackType
from typing import Any

from rl_transport._base.arguments import flag
from rl_transport._base.operations import limit_time, operation
from rl_transport._run.beginning import begin
from rl_transport._run.launch import Standing
from rl_transport._run.membership import Membership
from rl_transport._run.status import run_status


class Run:
    """One member of a run, as `connect` returns it.

    It pickles as its address, password included, and unpickles as a new member. In a forked child
    it becomes a new member by itself.
    """

    def __init__(self, link: Membership) -> None:
        self._membership = link
        link.upkeep.defer_until_collected(self, functools.partial(link.close_unasked, None))

    @property
    def name(self) -> str:
        return self._membership.name

    @operation
    def begin(self, *, fresh: bool = False, timeout: float | None = None) -> None:
        """Begin a launch, which lasts until this run is closed or its process dies.

        The stored data stays, unless `fresh` empties the run first, as `delete` does. What the
        earlier launch has finished is open again, and workers wait for this launch's weights.
        Within a launch that the caller belongs to, it does nothing. Raises `ConfigMismatch` if
        another living process has begun one.
        """
        limit_time(timeout)
        begin(self._membership, flag("fresh", fresh))

    @operation
    def status(self) -> dict[str, Any]:
        """The run's members, workers and objects, as plain data."""
        return run_status(self._membership.member(), self.name)

    def stats(self) -> dict[str, float]:
        """Sums of the counters that all objects have."""
        totals = dict.fromkeys(("items", "bytes", "produced", "consumed", "dropped"), 0)
        for entry in self.status()["objects"]:
            for key, count in entry["stats"].items():
                if key in totals or key.startswith("dropped_"):
                    totals[key] = totals.get(key, 0) + count
        return dict(totals)

    @operation
    def delete(self) -> None:
        """Remove all that the run holds, and close its handles. Other members get `Unavailable`."""
        self._membership.delete()

    @operation
    def close(self, timeout: float | None = None) -> None:
        """Close every handle, which confirms its writes, and leave the run."""
        self._membership.close(None, timeout)

    def __enter__(self) -> "Run":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._membership.close(error)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rejoin, (self._membership.reconnect, self._membership.standing.token)

    def __repr__(self) -> str:
        return f"<Run {self.name!r} at {self._membership.server.address}>"


def _rejoin(reconnect: Callable[[], Any], token: str) -> Any:
    """A copy belongs to its original's launch, but does not train in it until it calls `begin`."""
    run = reconnect()
    membership_of(run).standing = Standing(token)
    return run


def membership_of(run: Run) -> Membership:
    if not isinstance(run, Run):
        kind = f"{type(run).__module__}.{type(run).__name__}".removeprefix("builtins.")
        raise TypeError(f"run must come from connect(), not be a {kind}")
    return run._membership
