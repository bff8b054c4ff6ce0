"""An outline is a frame in which numbers stand for the large arrays and tensors of a value."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from rl_transport._values.codec import decoder
from rl_transport._values.codec import frame as f
from rl_transport._values.codec.encoder import Encoder
from rl_transport._values.codec.header import HeaderReader

LEFT_OUT = "rl_transport.left_out"


class _Outliner(Encoder):
    """An encoder that sets chosen leaves aside, and writes their numbers in their place."""

    __slots__ = ("_leaves_out", "left_out")

    def __init__(self, leaves_out: Callable[[Any], bool]) -> None:
        self._leaves_out = leaves_out
        super().__init__()

    def _renew(self) -> None:
        super()._renew()
        self.left_out: list[Any] = []

    def node(self, value: Any) -> Any:
        if not self._leaves_out(value):
            return super().node(value)
        self.left_out.append(value)
        return self._tag(f.REGISTERED, LEFT_OUT, len(self.left_out) - 1)


def outline_of(
    value: Any, leaves_out: Callable[[Any], bool], allow_pickle: bool
) -> tuple[bytes, list[Any]]:
    """The outline, and the parts that it leaves out. All tensors on a GPU must be among them."""
    outliner = _Outliner(leaves_out)
    parts, _ = outliner.host_parts(value, allow_pickle)
    return b"".join(parts), outliner.left_out


class Deferred:
    """Stands for an array or a tensor until code that needs the real thing is given it."""

    def resolve(self) -> Any:
        raise NotImplementedError


class _Completer(HeaderReader):
    """Reads an outline, and puts the leaves that were set aside back in."""

    makes_views = False
    left_out: Callable[[int], Any]

    def registered(self, name: Any, state: Any) -> Any:
        if name == LEFT_OUT:
            return self.left_out(state)
        return super().registered(name, _resolved(state))

    def instance(self, name: Any, form: Any, fields: Any, others: Any, may_import: Any) -> Any:
        return super().instance(name, form, _resolved(fields), _resolved(others), may_import)


def _resolved(value: Any) -> Any:
    kind = type(value)
    if kind in (list, tuple):
        return kind(map(_resolved, value))
    if kind in (dict, OrderedDict):
        return kind((key, _resolved(child)) for key, child in value.items())
    return value.resolve() if isinstance(value, Deferred) else value


def value_of(outline: Any, left_out: Callable[[int], Any], allow_pickle: bool, device: Any) -> Any:
    """`left_out` gives the part with a number. Only plain containers may hold a `Deferred`."""
    completer = _Completer(data := bytearray(outline))
    completer.left_out, completer.allow_pickle, completer.device = left_out, allow_pickle, device
    return decoder.read(data, completer)
