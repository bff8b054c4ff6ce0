"""A PyTorch dataset over episodes, a queue, a table's stage or either kind of buffer."""

import itertools
import logging
import operator
import sys
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

import rl_transport as rt
from rl_transport import aio
from rl_transport._awaiting.own_loop import TaskOnThread
from rl_transport._values.codec import gpu
from rl_transport._values.collate import stack
from rl_transport._values.containers import Path, fields_of, is_jax_array, rebuild, tensor_dict_in

__all__ = ["RolloutDataset"]

_log = logging.getLogger("rl_transport")
_NO_WORKERS = (
    "RolloutDataset prefetches on threads, and a loader's worker would acknowledge batches before "
    "they are trained on. Iterate over it directly, or use DataLoader(dataset, batch_size=None) "
    "with num_workers=0"
)

_Source = rt.TrainerFetcher | rt.Queue | rt.Table | rt.ReplayBuffer | rt.TrajectoryBuffer
_Prepared = tuple[Any, Any]
"""A batch or a sample of trajectories, and what the trainer gets of it."""


def _as_tensors(value: Any, device: torch.device | None) -> Any:
    """The same structure, with tensors on `device` for its numeric arrays and tensors."""
    if is_jax_array(value) and isinstance(value.dtype, np.dtype):
        value = np.asarray(value)
    if isinstance(value, np.ndarray):
        value = _from_numpy(value)
    if isinstance(value, torch.Tensor) or tensor_dict_in(value) is not None:
        return value if device is None else value.to(device)
    if isinstance(value, list):
        return [_as_tensors(part, device) for part in value]
    if (fields := fields_of(value)) is None:
        return value
    return rebuild(value, {key: _as_tensors(part, device) for key, part in fields.items()})


def _from_numpy(array: Any) -> Any:
    """The array stays as it is if torch has no such dtype."""
    if array.dtype.type.__module__ == "ml_dtypes":  # bfloat16 and the like, which NumPy lacks
        name = array.dtype.name
        if not name.startswith(("bfloat", "float8")) or not hasattr(torch, name):
            return array
        bits = _from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, name))
    if array.dtype.kind not in "biufc":
        return array
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def _tensors_in(value: Any, path: Path = ()) -> Iterator[tuple[Path, torch.Tensor]]:
    """Each tensor with the keys that lead to it. All elements of a list have the same path."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, list):
        if not (value and isinstance(value[0], int | float | str)):  # such as thousands of tokens
            for part in value:
                yield from _tensors_in(part, path)
    elif not isinstance(value, np.ndarray | int | float | type):
        for key, part in (fields_of(value) or {}).items():
            yield from _tensors_in(part, (*path, key))


def _moved(value: Any, paths: set[Path], device: torch.device, path: Path = ()) -> Any:
    """The value with its tensors at `paths` on `device`. Parts without any stay the same object."""
    if not any(path == each[: len(path)] for each in paths):
        return value
    if isinstance(value, torch.Tensor) or tensor_dict_in(value) is not None:
        return value.to(device)
    if isinstance(value, list):
        return [_moved(part, paths, device, path) for part in value]
    if (fields := fields_of(value)) is None:
        return value
    return rebuild(value, {k: _moved(v, paths, device, (*path, k)) for k, v in fields.items()})


def _brought_together(values: list[Any], device: torch.device | None) -> list[Any]:
    """Move to `device` each field that the values have on different devices, so that it stacks.

    Other fields wait until they are collated, since one large copy is faster than many small ones.
    """
    if device is None or gpu.started_cuda() is None:
        return values
    places: defaultdict[Path, set[torch.device]] = defaultdict(set)
    for path, tensor in _tensors_in(values):
        places[path].add(gpu.device_of(tensor))
    scattered = {path for path, found in places.items() if len(found) > 1}
    return [_moved(value, scattered, device) for value in values]


def _is_fault_of_this_process(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and str(error).startswith("CUDA error")


def _positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return operator.index(value)


class _Read(TaskOnThread[_Prepared]):
    """One batch being read and prepared on a thread. Cancelling it undoes the read."""

    def undo(self) -> None:
        has_batch = self.wait(0) and self.task.exception() is None
        if has_batch and isinstance(batch := self.task.result()[0], rt.Batch):
            batch.put_back()


class RolloutDataset(IterableDataset[Any]):
    """Whole batches of tensors. The next one is read while the trainer works on this one.

    A batch is acknowledged when the trainer asks for the next, or calls `ack` or `state_dict`. If
    the loop is left before that, the batch is released, and the prefetched one is put back.

    `collate` turns a list of values into one value, by default by stacking. A loop ends with its
    source, or after `steps` batches. `timeout` counts from when the trainer asks for a batch, or
    for episodes from when its read begins. `stage` is a table's, and other `options`, such as
    `group` or `ahead`, go to the source's read.
    """

    batch: Any = None
    """Where the trainer's current value came from: keys, versions, probabilities and so on."""
    remainder = 0
    """After the end of a queue or table: how many items the ranks could not share out evenly."""

    def __init__(
        self,
        source: _Source,
        batch_size: int,
        *,
        stage: str | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        device: torch.device | str | int | None = None,
        prefetch: bool = True,
        steps: int | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(source, _Source):
            raise TypeError(
                "source must be a TrainerFetcher, Queue, Table, ReplayBuffer or TrajectoryBuffer "
                f"of rl_transport, not {source!r}"
            )
        if isinstance(source, rt.Table) != (stage is not None):
            raise ValueError("give stage= for a table, and for no other source")
        if collate is not None and not callable(collate):
            raise TypeError(f"collate must be a function, not {type(collate).__name__}")
        if prefetch not in (False, True):
            raise ValueError(f"prefetch is True, for one batch, or False, not {prefetch!r}")
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be at least 0 seconds, not {timeout}")
        self._source = source
        self._size = _positive("batch_size", batch_size)
        self._steps = None if steps is None else _positive("steps", steps)
        self._stage = stage
        self._collate = collate
        # A plain "cuda" means the GPU that is current now, whichever thread loops later.
        self._device = None if device is None else gpu.device_of(torch.empty(0, device=device))
        self._prefetch = prefetch
        self._timeout = None if timeout is None else min(timeout, threading.TIMEOUT_MAX)
        self._options = options
        self._episodes: Any = None
        self._read: _Read | None = None
        self._pass: object = None
        self._lock = threading.RLock()

    def __iter__(self) -> Iterator[Any]:
        """Starting a loop ends the one before."""
        if get_worker_info() is not None:
            raise ValueError(_NO_WORKERS)
        self._warn_without_ranks()
        return self._batches()

    def stats(self) -> dict[str, Any]:
        """The source's counters."""
        return self._source.stats()

    def ack(self) -> None:
        """Say that the current batch has been trained on, as before a `break`."""
        if isinstance(self.batch, rt.Batch):
            self.batch.ack()

    def state_dict(self) -> dict[str, Any]:
        """A named reader's state, in which the current batch counts as trained on."""
        source = self._resumable()
        self.ack()
        return source.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """End any loop, and go on from a checkpoint. Every rank calls this."""
        source = self._resumable()
        self.close()
        source.load_state_dict(state)

    def close(self) -> None:
        """End the current loop and give back what it holds. The source stays open."""
        with self._lock:
            read, batch = self._read, self.batch
            self._read = self.batch = self._pass = None
            if read is not None:
                read.undo()
            if read is not None or batch is not None:
                self._episodes = None
            if isinstance(batch, rt.Batch):
                try:
                    batch._give_up(None)
                except rt.TransportError as error:  # the trainer's own error matters more
                    _log.warning("could not release a batch: %s", error)

    def __enter__(self) -> "RolloutDataset":
        return self

    def __exit__(self, *outcome: object) -> None:
        self.close()

    def __getstate__(self) -> NoReturn:
        raise TypeError(f"cannot pickle this dataset. {_NO_WORKERS}")

    def _resumable(self) -> rt.Queue | rt.Table:
        if not isinstance(self._source, rt.Queue | rt.Table):
            raise TypeError("only a queue or table with a named reader has a state to resume from")
        return self._source

    def _warn_without_ranks(self) -> None:
        source, distributed = self._source, torch.distributed
        if isinstance(source, rt.ReplayBuffer | rt.TrajectoryBuffer) or not (
            distributed.is_available() and distributed.is_initialized()
        ):
            return
        ranks = distributed.get_world_size()
        if ranks > 1 and source.world_size * getattr(source, "replica_size", 1) == 1:
            warnings.warn(
                f"torch.distributed has {ranks} ranks, but {source!r} was opened without rank= and "
                "world_size=. If several ranks read it, they may get the same data or different "
                "numbers of steps, and then hang",
                stacklevel=3,
            )

    def _batches(self) -> Iterator[Any]:
        self.close()
        self._pass = this_pass = object()
        self.remainder = 0
        try:
            for step in itertools.islice(itertools.count(1), self._steps):
                prepared = self._next(this_pass)
                with self._lock:
                    if prepared is None or self._pass is not this_pass:
                        return
                    self.batch, self._read = prepared[0], None
                    if self._prefetch and step != self._steps:
                        self._read = self._start_read(None)
                yield prepared[1]
                with self._lock:
                    if self._pass is not this_pass:
                        return
                    self.ack()
                    self.batch = prepared = None
        finally:
            if self._pass is this_pass and not sys.is_finalizing():
                self.close()

    def _next(self, this_pass: object) -> _Prepared | None:
        """None at the end of the source, or if another thread has closed the dataset."""
        # Episodes are never asked for twice: a new iteration would start with those that another
        # rank still holds. So their iteration keeps the time itself.
        may_repeat = not isinstance(self._source, rt.TrainerFetcher)
        was_ahead = self._read is not None
        timeout: float | None = None
        while True:
            with self._lock:
                if self._pass is not this_pass:
                    return None
                read = self._read = self._read or self._start_read(timeout)
            if read.wait(self._timeout if may_repeat and timeout is None else None):
                try:
                    return read.task.result()
                except rt.Timeout as error:
                    raise rt.Timeout(f"no batch has come in time. Last seen: {error}") from None
                except rt.Finished as end:
                    self.remainder = end.remainder
                    if not (was_ahead and may_repeat):
                        return None
                    # Only a reader that holds nothing waits for what others may yet give back.
                    was_ahead = False
            else:  # one last look, whose outcome the ranks agree on
                timeout = 0.0
            with self._lock:
                if self._read is read:
                    self._read = None

    def _start_read(self, timeout: float | None) -> _Read:
        like_the_trainer = gpu.like_this_thread()

        async def prepare() -> _Prepared:
            with like_the_trainer:
                return await self._prepare(timeout)

        return _Read("prefetch", prepare())

    async def _prepare(self, timeout: float | None) -> _Prepared:
        batch = aio.unwrap(await self._take(timeout))
        if not isinstance(batch, rt.Batch):  # Trajectories come stacked, and need no giving back.
            data = batch.data if self._collate is None else self._collate(batch.data)
            return batch, _as_tensors(data, self._device)
        try:
            collate = stack if self._collate is None else self._collate
            values = _brought_together(batch.values, self._device)
            return batch, _as_tensors(collate(values), self._device)
        except BaseException as error:
            if _is_fault_of_this_process(error):
                batch.put_back()
            else:
                batch.release()  # an attempt, so that a queue gives up on what cannot be collated
            raise

    async def _take(self, timeout: float | None) -> Any:
        source, options = aio.wrap(self._source), {**self._options, "timeout": timeout}
        if isinstance(self._source, rt.Queue):
            return await source.get(self._size, **options)
        if isinstance(self._source, rt.Table):
            return await source.take(self._stage, self._size, **options)
        if isinstance(self._source, rt.ReplayBuffer):
            return await source.sample(self._size, **options)
        if isinstance(self._source, rt.TrajectoryBuffer):
            draw = source.sample if "length" in options else source.transitions
            return await draw(self._size, **options)
        if self._episodes is None:
            self._episodes = source.batches(self._size, timeout=self._timeout, **self._options)
        if (batch := await anext(self._episodes, None)) is None:
            raise rt.Finished("there are no more episodes")
        return batch
