"""Pickling by value. A pickle that refers to the writer's memory or files is no snapshot."""

import io
import pickle
import sys
from typing import Any

import numpy as np

from rl_transport._values.codec.classes import home_of
from rl_transport._values.codec.composites import short_name

_SHARED_MEMORY = "it is only the name of shared memory; send an array of its contents"
_UNSENDABLE = {
    "torch.DTensor": (
        "it is one rank's shard; call its full_tensor() on every rank and send that, or publish "
        "it through Weights that have a rank and a world_size"
    ),
    "torch.ShardedTensor": "it is one rank's shard; gather() it on every rank, and send the result",
    "multiprocessing.SharedMemory": _SHARED_MEMORY,
    "multiprocessing.ShareableList": _SHARED_MEMORY,
    "multiprocessing.BaseProxy": "it only refers to an object in a manager; send its _getvalue()",
}


class Unsendable(Exception):
    """A part of a value may not travel even as a pickle. The message says why."""


def why_unsendable(kind: type) -> str | None:
    """The reason and the remedy, for a type that not even a pickle can carry whole."""
    for base in kind.__mro__:
        if reason := _UNSENDABLE.get(short_name(base)):
            return f"a {kind.__name__} cannot travel: {reason}"
    return None


def in_memory(value: Any) -> Any:
    """An array or tensor that is backed by a file, as a plain one. None for any other value."""
    if isinstance(value, np.memmap):
        return np.asarray(value)
    if short_name(type(value)) == "tensordict.MemoryMappedTensor":
        return value.as_subclass(sys.modules["torch"].Tensor)
    return None


class _Pickler(pickle.Pickler):
    """Refuses what would not arrive as a snapshot of its contents."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self._sendable: set[type] = set()

    def reducer_override(self, value: Any) -> Any:
        if (kind := type(value)) not in self._sendable:
            if reason := why_unsendable(kind):
                raise Unsendable(reason)
            self._sendable.add(kind)
        plain = in_memory(value)
        if short_name(kind) == "tensordict.PersistentTensorDict" or (
            short_name(kind) == "tensordict.TensorDict" and value.is_memmap()
        ):
            plain = value.to_tensordict()
        return NotImplemented if plain is None else plain.__reduce_ex__(5)


def dumps(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _Unpickler(pickle.Unpickler):
    """Finds a class also where the writer knew its module by another name."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(home_of(module, name), name)


def loads(data: memoryview) -> Any:
    return _Unpickler(io.BytesIO(data)).load()
