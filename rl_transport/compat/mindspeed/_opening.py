"""Where the adapter's tables are, and each process's handles on them."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import rl_transport as rt
from rl_transport._base.fork import PerProcess
from rl_transport.compat._site import Installation, Site

T = TypeVar("T")

_KEEPER = ""  # a stage that nobody takes, so that rows stay until they are dropped
_NO_LIMIT = 10**15 - 1  # the rows bound a dock; a full byte budget could only make it hang


@dataclasses.dataclass
class _Installation(Installation):
    """Also holds the timeout that `install` was given."""

    timeout: float = 300


installation = _Installation()
_opened = PerProcess[dict[tuple[Any, ...], tuple[rt.Run, Any]]](dict)


def open_table(run: rt.Run, name: str, consumers: Iterable[str] = ()) -> rt.Table:
    stages = dict.fromkeys([_KEEPER, *consumers])
    return rt.Table(run, f"mindspeed/{name}", stages=stages, max_bytes=_NO_LIMIT)


def per_process(site: Site, name: str, make: Callable[[rt.Run, str], T]) -> T:
    """What `make` returned in this process, for as long as it stays in the run."""
    run, key = site.connect(), (site, name, make)
    found = _opened.here.get(key)
    if found is not None and found[0] is not run:
        let_go(site, name, make)
        found = None
    handles: T = (found or _opened.here.setdefault(key, (run, make(run, name))))[1]
    return handles


def let_go(site: Site, name: str, make: Callable[[rt.Run, str], Any]) -> None:
    _opened.here.pop((site, name, make), None)
