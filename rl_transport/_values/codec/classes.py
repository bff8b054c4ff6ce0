"""Named tuples, enums, dataclasses and tensorclasses, which travel by the name of their class.

A reader looks the class up among the modules that it has imported, and fills in a bare instance.
So a frame can neither make it import anything nor run a constructor.
"""

import dataclasses
import enum
import functools
import importlib
import sys
import types
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

from rl_transport._base.errors import CodecError
from rl_transport._values.containers import attributes_of, is_written_in_python, slots_of

_PICKLE_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")


class Form(NamedTuple):
    """How the instances of one class are taken apart and put together."""

    name: str
    split: Callable[[Any], tuple[Any, Any]]
    """Gives an instance's fields, and its other attributes or None."""
    join: Callable[[Any, Any], Any]


@functools.lru_cache(maxsize=1024)
def form_of(cls: Any) -> Form | None:
    if issubclass(cls, enum.Enum):
        return _enum_form(cls)
    if issubclass(cls, tuple):
        return _tuple_form(cls)
    if getattr(cls, "_is_tensorclass", False):
        return _tensorclass_form(cls)
    if dataclasses.is_dataclass(cls) and is_written_in_python(cls):
        return _dataclass_form(cls)
    return None


@functools.lru_cache(maxsize=1024)
def name_of(cls: Any) -> str | None:
    """The "module:name" under which a reader can find a class, or None if there is none."""
    module, name = str(cls.__module__), cls.__qualname__
    if _look_up(module, name) is not cls:
        # namedtuple() takes a name of its own, which need not be that of the variable.
        variables = list(_variables(sys.modules.get(module)).items())
        name = next((key for key, value in variables if value is cls), None)
        if name is None and "<locals>" not in cls.__qualname__:
            name = cls.__qualname__  # a notebook may have defined the class again since
    # A process that multiprocessing has spawned gives the main script another name.
    return name and f"{'__main__' if module == '__mp_main__' else module}:{name}"


@functools.lru_cache(maxsize=1024)
def has_own_pickling(cls: Any) -> bool:
    return any(
        getattr(getattr(cls, hook, None), "__module__", None)
        not in (None, "dataclasses", "enum", "tensordict.tensorclass")
        for hook in _PICKLE_HOOKS
    )


def home_of(module: str, name: str) -> str:
    """The library's private modules move between releases, and its public names stay."""
    is_public = module.startswith("rl_transport._") and _look_up("rl_transport", name)
    return "rl_transport" if is_public else module


def find(name: str, form_name: str, may_import: bool) -> Form:
    module, _, path = name.partition(":")
    module = home_of(module, path)
    if may_import and module not in sys.modules:
        importlib.import_module(module)
    cls = _look_up(module, path)
    if cls is None and module == "__main__":
        cls = _look_up("__mp_main__", path)
    if not isinstance(cls, type):
        raise CodecError(_not_found(module[:200], path[:200]))
    form = form_of(cls)
    if form is None or form.name != form_name:
        raise CodecError(f"{name[:200]!r} is a {form_name[:40]!r} in the writer, but not here")
    return form


def _not_found(module: str, path: str) -> str:
    if module == "__main__":
        remedy = "the writer's main script defines it. Move it to a module that both import"
    elif module in sys.modules:
        remedy = f"the module {module!r} has no such class here"
    else:
        remedy = f"import {module!r} before reading, since a read imports nothing"
    return f"the value holds a {f'{module}.{path}'!r}; {remedy}"


def _look_up(module: str, path: str) -> Any:
    found: Any = sys.modules.get(module)
    for name in path.split("."):
        found = _variables(found).get(name)
    return found


def _variables(owner: Any) -> Any:
    """Unlike `getattr`, this cannot make a lazy module import anything."""
    if issubclass(type(owner), types.ModuleType):
        return object.__getattribute__(owner, "__dict__")
    return vars(owner) if issubclass(type(owner), type) else {}


def other_fields(fields: Any, ours: list[str]) -> ValueError:
    theirs = [key[:80] if type(key) is str else "?" for key in islice(fields, 100)]
    return ValueError(f"the writer's class has the fields {theirs}, this one {ours}")


def _enum_form(cls: Any) -> Form:
    members = cls.__members__

    def split(member: Any) -> tuple[Any, None]:
        return member.name if member.name in members else member.value, None

    def join(state: Any, _: Any) -> Any:
        if type(state) is int and issubclass(cls, enum.Flag):  # several flags together, or none
            return cls(state)
        if type(state) is not str or state not in members:
            raise ValueError(f"this class has no member {repr(state)[:80]}")
        return members[state]

    return Form("enum", split, join)


def _tuple_form(cls: Any) -> Form | None:
    if hasattr(cls, "n_sequence_fields"):  # one that is written in C, as what torch.max returns
        is_whole = cls.n_sequence_fields == cls.n_fields
        join_in_c = lambda parts, _: cls(parts)  # noqa: E731
        return Form("struct", lambda value: (list(value), None), join_in_c) if is_whole else None
    if not hasattr(cls, "_fields"):
        return None
    names = list(cls._fields)

    def split(value: Any) -> tuple[Any, Any]:
        return dict(zip(names, value, strict=True)), getattr(value, "__dict__", None) or None

    def join(fields: Any, others: Any) -> Any:
        if list(fields) != names and set(fields) != set(names):
            raise other_fields(fields, names)
        value = tuple.__new__(cls, [fields[name] for name in names])
        if others is not None:
            vars(value).update(others)
        return value

    return Form("named tuple", split, join)


def _dataclass_form(cls: Any) -> Form:
    names = [field.name for field in dataclasses.fields(cls)]
    known = set(names)
    required = {field.name for field in dataclasses.fields(cls) if field.init}
    slots = slots_of(cls)
    # An earlier release has stored the library's own classes without their newer fields.
    own = dataclasses.fields(cls) if cls.__module__.startswith("rl_transport.") else ()
    defaults = {each.name: each.default for each in own if each.default is not dataclasses.MISSING}

    def split(instance: Any) -> tuple[Any, Any]:
        attributes = attributes_of(instance) if slots else vars(instance)
        if attributes.keys() == known:
            return attributes, None
        fields = {name: getattr(instance, name) for name in names if hasattr(instance, name)}
        # These are what __post_init__ has added, which will not run again. The typing module
        # notes in an instance of Generic[T] which T it was made with, which is no data.
        others = {k: v for k, v in attributes.items() if k not in known and k != "__orig_class__"}
        return fields, others or None

    def join(fields: Any, others: Any) -> Any:
        if defaults:
            fields = defaults | fields
        if not required <= fields.keys() <= known:
            raise other_fields(fields, names)
        attributes = fields if others is None else {**fields, **others}
        instance = object.__new__(cls)
        if not slots:
            vars(instance).update(attributes)
            return instance
        for name, value in attributes.items():
            if name in slots:
                slots[name].__set__(instance, value)
            else:
                vars(instance)[name] = value
        return instance

    return Form("dataclass", split, join)


def _tensorclass_form(cls: Any) -> Form:
    names = [field.name for field in dataclasses.fields(cls)]

    def split(instance: Any) -> tuple[Any, Any]:
        state = instance.__getstate__()
        return state["tensordict"], dict(state["non_tensordict"])

    def join(entries: Any, others: Any) -> Any:
        if not isinstance(entries, sys.modules["tensordict"].TensorDictBase):
            raise ValueError("it holds no TensorDict")
        if not set(fields := [*entries.keys(), *others]) <= set(names):
            raise other_fields(fields, names)
        instance = object.__new__(cls)
        instance.__setstate__({"tensordict": entries, "non_tensordict": others})
        return instance

    return Form("tensorclass", split, join)
