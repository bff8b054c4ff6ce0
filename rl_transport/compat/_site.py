"""Where an adapter's objects live, and the one `Run` that a process has there."""

import dataclasses
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import rl_transport as rt
from rl_transport._base.environment import run_name
from rl_transport._base.fork import PerProcess

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Site:
    """The arguments of `connect`. It pickles and forks freely, as it holds no connection."""

    url: str | None = dataclasses.field(default=None, repr=False)  # it may hold a password
    run: str | None = None
    allow_pickle: bool = False
    heartbeat_timeout: float = 30.0

    def __post_init__(self) -> None:
        if not isinstance(self.url, str | None):
            raise TypeError(f"url must be a str or None, not {type(self.url).__name__}")
        if not isinstance(self.run, str | None):
            raise TypeError(f"run must be the run's name, not a {type(self.run).__name__}")
        # The process that unpickles this may have another environment.
        object.__setattr__(self, "run", run_name(self.run))
        if self.url is None:
            object.__setattr__(self, "url", os.environ.get("RL_TRANSPORT_URL") or None)

    def connect(self) -> rt.Run:
        """This process's member of the run. It is shared, so close handles and not the run."""
        with _lock.here:
            if self not in _runs:
                _runs[self] = rt.connect(
                    self.url,
                    self.run,
                    allow_pickle=self.allow_pickle,
                    heartbeat_timeout=self.heartbeat_timeout,
                )
            return _runs[self]

    def shared(self, make: Callable[..., T], *arguments: Any) -> T:
        """`make(run, *arguments)`, once in a process, however many clients it unpickles."""
        run, made = self.connect(), _made.here
        if (found := made.get(key := (make, run, arguments))) is None:
            with _making.here:
                if (found := made.get(key)) is None:
                    found = made[key] = make(run, *arguments)
        return cast(T, found)

    def forget(self, make: Callable[..., Any], *arguments: Any) -> None:
        """Let go of what `shared` has made."""
        _made.here.pop((make, self.connect(), arguments), None)

    def disconnect(self) -> None:
        """Close this process's member with all its handles. The next `connect` joins anew."""
        with _lock.here:
            run = _runs.pop(self, None)
        if run is not None:
            run.close()


# A run stays usable in a forked child, where it becomes a new member by itself. A lock does not.
_runs: dict[Site, rt.Run] = {}
_lock = PerProcess(threading.Lock)
_made = PerProcess[dict[tuple[Any, ...], Any]](dict)
_making = PerProcess(threading.RLock)


@dataclasses.dataclass
class Installation:
    """What one adapter's `install` was told in this process."""

    site: Site | None = None
    max_bytes: int | str | None = None
    timeout: float = 300

    @property
    def budget(self) -> dict[str, Any]:
        """Without `max_bytes`, an object keeps the limit that it has."""
        return {} if self.max_bytes is None else {"max_bytes": self.max_bytes}

    def current(self) -> Site:
        """The installed site, or else the default run on the default server."""
        return self.site or Site()
