"""The changes that a fill will make, and making them so that no mixture is ever left."""

import sys
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from rl_transport._base.errors import TransportError
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._base.operations import dismiss, on_failure
from rl_transport._objects.weights.fill.misfits import Torn, blame
from rl_transport._objects.weights.fill.names import Unmatched

Change: TypeAlias = Callable[[], object]


class Load(NamedTuple):
    """A change that runs foreign code, and so may fail however well it has been checked."""

    path: str
    run: Change
    back_up: Callable[[], Change]
    """Returns the change that restores the present state. That change may be run twice."""


class Write(NamedTuple):
    """Memory that the fill will write to, and with what."""

    path: str
    target: Any
    source: Any


class Plan:
    """The changes that a fill has found so far. None is made until all have been checked."""

    def __init__(self, strict: bool) -> None:
        self.unmatched = Unmatched(strict)
        self.loads: list[Load] = []
        self.changes: deque[tuple[str, Change]] = deque()
        """Changes that cannot fail once they are checked. Each may be made twice."""
        self.writes: list[Write] = []
        self.leaves = 0
        """How many parts of the target the weights have something for."""
        self.may_skip_weights = False
        """Whether a module's own code gets names that match none of its own, without `strict`."""
        self._undoing: list[Change] = []

    def carry_out(self) -> None:
        # Until the loads are done, an interrupt takes them back. Afterwards it completes the rest.
        on_failure(self, self._undo, unless=TransportError)
        for load in self.loads:
            try:
                self._undoing.append(load.back_up())
                load.run()
            except unless_interrupt(Exception) as error:
                self._undo()
                blame(load.path, error)
        on_failure(self, self._complete, unless=TransportError)
        self._complete()
        dismiss(self)

    def _undo(self) -> None:
        while self._undoing:
            self._undoing[-1]()
            self._undoing.pop()
        _forget_derived_weights()

    def _complete(self) -> None:
        while self.changes:
            path, change = self.changes[0]
            try:
                change()
            except unless_interrupt(Exception) as error:
                raise Torn(
                    f"copying into {path} failed after all checks had passed, so the target may "
                    f"hold parts of two versions until a read succeeds: {error!r}"
                ) from error
            self.changes.popleft()
        _forget_derived_weights()


def _forget_derived_weights() -> None:
    """Inside `autocast` or `parametrize.cached`, a model would go on with its old weights."""
    if (parametrize := sys.modules.get("torch.nn.utils.parametrize")) is not None:
        parametrize._cache.clear()
        sys.modules["torch"].clear_autocast_cache()
