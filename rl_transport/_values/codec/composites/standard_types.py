"""Python's own containers and numbers that msgpack lacks."""

from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

from rl_transport._values.codec.composites.composite import Composite, check_collisions

# A frame may name only these, since the reader will call a defaultdict's factory.
_FACTORIES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(bool, int, float, complex, str, bytes, tuple, list, set, frozenset, dict),
        *(Counter, OrderedDict, defaultdict, deque),
    )
}


def _set(kind: type) -> Composite:
    def decode(elements: Any) -> Any:
        check_collisions(_only(list, elements))
        return kind(elements)

    return Composite(f"builtins.{kind.__name__}", list, decode)


def _only(kind: type, state: Any) -> Any:
    if type(state) is not kind:
        raise ValueError(f"it holds a {type(state).__name__} in place of a {kind.__name__}")
    return state


def _encode_defaultdict(mapping: Any) -> Any:
    factory = mapping.default_factory
    name = getattr(factory, "__name__", "")
    # Any other factory is left for pickle, or to be refused like any function.
    return {
        "default_factory": name if _FACTORIES.get(name) is factory else factory,
        "items": dict(mapping),
    }


def _decode_defaultdict(state: Any) -> Any:
    factory = state["default_factory"]
    if type(factory) is str:
        factory = _FACTORIES[factory] if factory else None
    return defaultdict(factory, _only(dict, state["items"]))


COMPOSITES = (
    _set(set),
    _set(frozenset),
    Composite("builtins.complex", lambda z: [z.real, z.imag], lambda parts: complex(*parts)),
    Composite(
        "collections.deque",
        lambda value: [list(value), value.maxlen],
        lambda state: deque(_only(list, state[0]), state[1]),
    ),
    Composite("collections.Counter", dict, lambda counts: Counter(_only(dict, counts))),
    Composite("collections.defaultdict", _encode_defaultdict, _decode_defaultdict),
)
