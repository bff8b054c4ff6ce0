"""What a handle has read last, and what the run's status is told about that."""

import enum
from collections.abc import Iterator
from itertools import islice
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from rl_transport._base.operations import on_failure
from rl_transport._objects.weights.fill.modules import is_module
from rl_transport._objects.weights.reading import Read
from rl_transport._objects.weights.shards import is_dense, is_dtensor
from rl_transport._run.client import ObjectClient
from rl_transport._values.containers import fields_of, is_jax_array, is_tensor, is_written_in_python

_ADDRESSES_KEPT = 4
"""A few are enough to recognize a target, and every read that fills one has to find them."""


class _State(NamedTuple):
    """It is replaced as a whole, so that an interrupt cannot leave it half changed."""

    label: int | None = None
    serial: int = 0
    """`poll` looks for a later one."""
    shown: tuple[int, int] | None = None
    """The label and the ordinal that status shows."""
    filled: frozenset[int] = frozenset()
    """Some addresses in the target that holds the version that status shows, if there is one."""


class LastRead:
    """The version that a handle has read last. Status shows the same, except after a read *on the
    side*: one that asks for an older version and leaves a filled target with the newer one."""

    def __init__(self, client: ObjectClient) -> None:
        self._client = client
        self._fields = dict(client.fields)
        self._state = _State()
        self._before: tuple[int, _State] | None = None
        """The number of the last read, and the state before it."""

    @property
    def label(self) -> int | None:
        return self._state.label

    @property
    def serial(self) -> int:
        return self._state.serial

    def note_taken(self, read: Read, into: Any = None) -> None:
        """The caller has this version, though its call may yet fail. Safe to repeat."""
        state = self._state
        if self._before is None or self._before[0] != read.number:
            self._before = read.number, state
        goes_back = read.is_by_label and state.shown is not None and read.ordinal < state.shown[1]
        if goes_back and state.filled and state.filled.isdisjoint(_addresses_in(into)):
            self._set(state._replace(label=read.label, serial=0))
        else:
            filled = frozenset(islice(_addresses_in(into), _ADDRESSES_KEPT))
            self._set(_State(read.label, 0, (read.label, read.ordinal), filled))

    def note_returned(self, read: Read) -> None:
        """`poll` need not offer the version again, unless the caller never gets this result."""
        on_failure(self, self._offer_again)
        self._state = self._state._replace(serial=read.serial)

    def note_torn(self) -> None:
        self._state = self._state._replace(label=None, serial=0)

    def take_back(self, read: Read) -> None:
        if self._before is not None and self._before[0] == read.number:
            self._set(self._before[1])

    def _offer_again(self) -> None:
        self._state = self._state._replace(serial=0)

    def _set(self, state: _State) -> None:
        shown = zip(("version", "ordinal"), map(str, state.shown or ()), strict=False)
        # The end of each read sends these to the server, and so does taking a new seat.
        self._state, self._client.fields = state, self._fields | dict(shown)


def _addresses_in(target: Any, outer: tuple[int, ...] = ()) -> Iterator[int]:
    """Where the target's arrays and tensors lie, and other objects that are filled in place.

    A target is known by its memory, since the container around that may be new at each read.
    `outer` has the ids of the containers around it, since a target may contain itself.
    """
    if target is None or is_jax_array(target) or id(target) in outer:
        return
    if isinstance(target, np.ndarray):
        yield target.ctypes.data
    elif is_tensor(target):
        local = target.detach().to_local() if is_dtensor(target) else target
        yield (is_dense(local) and local.data_ptr()) or id(target)
    elif is_module(target):
        yield id(target)  # which stays the same if the module moves to another device
        for parameter in target.parameters():
            yield from _addresses_in(parameter)
    elif (children := _children_of(target)) is not None:
        for child in children:
            yield from _addresses_in(child, (*outer, id(target)))
    elif _is_mutable_object(target):
        yield id(target)


def _is_mutable_object(target: Any) -> bool:
    """Constants, such as a dtype or the member of an enum, may be in several targets at once."""
    has_state = hasattr(target, "__dict__") and not isinstance(target, enum.Enum)
    return has_state and is_written_in_python(type(target))


def _children_of(target: Any) -> Any:
    if isinstance(target, list):
        return target
    if "tensordicts" in getattr(target, "__dict__", ()):
        return target.tensordicts  # the entries of a lazy stack would be copies
    fields = vars(target) if isinstance(target, SimpleNamespace) else fields_of(target)
    return None if fields is None else fields.values()
