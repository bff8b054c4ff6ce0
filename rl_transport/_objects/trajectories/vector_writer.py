"""What the steps of a vector environment are written through."""

import functools
from typing import Any

import numpy as np

from rl_transport._base.arguments import version_label
from rl_transport._base.fork import PerProcess
from rl_transport._base.operations import limit_time, operation
from rl_transport._delivery.buffers import priorities_of
from rl_transport._objects.trajectories.additions import Block, VectorTrack
from rl_transport._objects.trajectories.appending import Appender
from rl_transport._objects.trajectories.chunks import NO_VERSION, TERMINATED, TRUNCATED, last_flags
from rl_transport._objects.trajectories.layout import Layout
from rl_transport._objects.trajectories.replica import Replica
from rl_transport._objects.trajectories.writer import StepWriter, declared, packed
from rl_transport._run.client import ObjectClient
from rl_transport._values.containers import is_tensor


class VectorWriter(StepWriter):
    """Writes the episodes of `size` environments that are stepped together, and reset themselves.

    A row has an observation, the action taken on it and the reward for that. `terminated` and
    `truncated` are what the same call of `step` returned. With "next_step", the row after an
    episode's end is no step, and is stored as that episode's `last`. With "same_step", `last` has
    a row for every environment, and only those that have ended are read.

    Like a single writer's, its writes are unconfirmed until `close` or the buffer's `flush`.
    """

    def __init__(
        self,
        client: ObjectClient,
        appenders: PerProcess[Appender],
        replicas: PerProcess[Replica],
        worker: int | None,
        size: int,
        resets_next_step: bool,
    ) -> None:
        new_track = functools.partial(VectorTrack, worker, size, resets_next_step)
        super().__init__(client, appenders, replicas, new_track)
        self._size, self._resets_next_step = size, resets_next_step

    @operation
    def append(
        self,
        steps: Any,
        *,
        terminated: Any,
        truncated: Any,
        last: Any = None,
        priorities: Any = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Add a row for every environment, or none. Leaves have the shape (size, ...)."""
        limit_time(timeout)
        self._add(steps, (self._size,), terminated, truncated, last, priorities, version)

    @operation
    def extend(
        self,
        steps: Any,
        *,
        terminated: Any,
        truncated: Any,
        last: Any = None,
        priorities: Any = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Like several appends, or none of them. Leaves have the shape (time, size, ...)."""
        limit_time(timeout)
        terminated = _on_host(terminated)
        if terminated.ndim < 2:
            raise ValueError(
                f"terminated has the shape {terminated.shape}; extend needs (time, {self._size})"
            )
        axes = len(terminated), self._size
        self._add(steps, axes, terminated, truncated, last, priorities, version)

    def _add(
        self,
        steps: Any,
        axes: tuple[int, ...],
        terminated: Any,
        truncated: Any,
        last: Any,
        priorities: Any,
        version: int | None,
    ) -> None:
        appender, track = self._own_track()
        if last is not None and self._resets_next_step:
            raise ValueError(
                "last is for autoreset='same_step'. This writer has 'next_step', and takes an "
                "episode's last observation from the row after its end"
            )
        endings = _flags("truncated", truncated, axes) * np.uint8(TRUNCATED)
        endings[_flags("terminated", terminated, axes)] = TERMINATED
        has_ended = endings != 0
        label = NO_VERSION if version is None else version_label(version)
        if priorities is not None:
            priorities = priorities_of(_each("priorities", priorities, axes).ravel(), endings.size)

        def pack(layout: Layout) -> Block:
            block = Block(track, layout, endings.size, (), priorities, label)
            flags = 0
            if last is None or not has_ended.any():
                block.columns = layout.pack_block(steps, axes)
            else:
                block.columns, block.last, lacks = layout.pack_with_last(steps, last, has_ended)
                block.lacks, flags = lacks, last_flags(layout, lacks)
            block.endings = (endings | has_ended * np.uint8(flags)).reshape(-1, self._size)
            return block

        layout = appender.layout or declared(appender, Layout.of(steps, len(axes)), pack)
        _, block = packed(appender, layout, pack)
        if block.steps:
            appender.add(block)


def _on_host(values: Any) -> Any:
    if not is_tensor(values):
        return np.asarray(values)
    values = values.detach().cpu()
    return (values.double() if values.is_floating_point() else values).numpy()


def _each(name: str, values: Any, axes: tuple[int, ...]) -> Any:
    """One value for each row. TorchRL gives such values a further axis of length 1."""
    values = _on_host(values)
    if values.shape not in (axes, (*axes, 1)):
        raise ValueError(f"{name} has the shape {values.shape}; this writer needs {axes}")
    return values.reshape(axes)


def _flags(name: str, values: Any, axes: tuple[int, ...]) -> Any:
    values = _each(name, values, axes)
    if values.dtype == bool:
        return values
    if values.dtype.kind not in "iuf" or not ((values == 0) | (values == 1)).all():
        raise TypeError(f"{name} must be True or False for each environment")
    return values != 0
