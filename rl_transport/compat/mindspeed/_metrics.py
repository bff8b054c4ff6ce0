"""A dock's metrics: each update is a row, and a reader applies them in order."""

import statistics
from collections.abc import Iterable, Mapping
from typing import Any

import rl_transport as rt
from rl_transport.compat._host import host_module


class Metric:
    """What `get_metrics` returns where the host's class is not to be had."""

    def __init__(self) -> None:
        self.metric: dict[str, Any] = {}

    def compute_max(self, key: str, value: Iterable[Any]) -> float:
        return max(map(float, value))

    def compute_min(self, key: str, value: Iterable[Any]) -> float:
        return min(map(float, value))

    def compute_mean(self, key: str, value: Iterable[Any]) -> float:
        return statistics.fmean(map(float, value))


def start(table: rt.Table, metrics: Any) -> type | None:
    """Store what the caller's object holds, and return its class."""
    if getattr(metrics, "metric", None):
        update(table, "", metrics.metric, cumulate=False)
    return None if metrics is None else type(metrics)


def update(table: rt.Table, key: str, value: Any, cumulate: bool) -> None:
    changes = dict(value) if isinstance(value, Mapping) else {key: value}
    for name, values in changes.items() if cumulate else ():
        if not isinstance(values, Iterable):
            raise TypeError(f"to cumulate {name!r}, pass a list, not a {type(values).__name__}")
        changes[name] = list(values)
    table.write(table.allocate(1), {"update": [(changes, bool(cumulate))]})


def read(table: rt.Table, kind: type | None) -> Any:
    metrics = (kind or getattr(host_module("mindspeed_rl.utils.metrics"), "Metric", Metric))()
    current: dict[str, Any] = {}
    for row in table.read(sorted(table.rows()), ["update"]).values:
        changes, cumulate = row["update"]
        for name, value in changes.items():
            if cumulate and isinstance(current.get(name), list):
                current[name].extend(value)
            else:
                current[name] = value
    metrics.metric = current
    return metrics
