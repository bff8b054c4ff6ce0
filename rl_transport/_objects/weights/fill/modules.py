"""Filling a torch module.

Most modules are filled tensor by tensor, which cannot fail once it is checked. A module with hooks,
extra state or its own way of loading goes through `load_state_dict`, after a backup.
"""

import copy
import functools
import sys
from typing import Any

import numpy as np

from rl_transport._base.interrupts import ignoring, unless_interrupt
from rl_transport._objects.weights.fill import leaves
from rl_transport._objects.weights.fill.casts import as_tensor, check_cast, check_small_floats
from rl_transport._objects.weights.fill.misfits import blame
from rl_transport._objects.weights.fill.names import dotted, pair_names, unpaired
from rl_transport._objects.weights.fill.plan import Change, Load, Plan, Write
from rl_transport._objects.weights.shards import is_dense, is_dtensor
from rl_transport._values.containers import is_jax_array, is_tensor
from rl_transport._values.paths import subscript

# What these add to loading only matters for older checkpoints, or for tensors that are replaced.
_HARMLESS = (
    "torch.nn.modules.module",
    "torch.nn.modules.batchnorm",
    "torch.nn.modules.instancenorm",
    "torch.distributed.fsdp._fully_shard.",
    "torch.distributed._composable.fsdp.",
)
_METHODS = ("load_state_dict", "_load_from_state_dict", "set_extra_state")
_SAVING_METHODS = ("state_dict", "_save_to_state_dict", "get_extra_state")


def is_module(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


@functools.lru_cache(maxsize=1024)
def _has_own_loading(kind: type) -> bool:
    methods = [getattr(kind, name) for name in _METHODS + _SAVING_METHODS]
    return not all(map(_is_harmless, methods))


def _is_harmless(code: Any) -> bool:
    return str(getattr(getattr(code, "hook", code), "__module__", "")).startswith(_HARMLESS)


def runs_code_to_load(module: Any) -> bool:
    for each in module.modules():
        kind: type = type(each)
        if _has_own_loading(kind):
            return True
        for hooks in (
            each._load_state_dict_pre_hooks,
            each._load_state_dict_post_hooks,
            each._state_dict_hooks,
        ):
            if hooks and not all(map(_is_harmless, hooks.values())):
                return True
    return False


def plan_module(plan: Plan, path: str, module: Any, source: Any) -> None:
    is_plain = not runs_code_to_load(module)
    ours = state = module.state_dict(keep_vars=True) if is_plain else module.state_dict()
    source = dotted(path, source.state_dict() if is_module(source) else source, state)
    pairs = pair_names(state, source)
    if len(pairs) < len(source):
        # A state dict leaves out buffers that are not persistent, but the weights may have them.
        ours = {**dict(module.named_buffers(remove_duplicate=False)), **state}
        pairs = pair_names(ours, source)
    missing = _missing(state, pairs)
    surplus = unpaired(source, pairs.values()) if len(pairs) < len(source) else []
    # A module's own code may rename entries that match no name, as weight norm does.
    may_rename = not is_plain and (plan.unmatched.strict or bool(surplus))
    if not may_rename:
        plan.unmatched.check(path, missing, surplus)
    elif not plan.unmatched.strict:
        plan.may_skip_weights = True

    plan.leaves += len(pairs)
    entries = {}
    for name, theirs in pairs.items():
        where, target, weights = subscript(path, name), ours[name], source[theirs]
        try:
            if getattr(weights, "shape", None) == (1,) and _has_shape(target, ()):
                weights = leaves.owned(weights)[0]  # as load_state_dict allows
            if is_plain or name not in state:
                leaves.plan_tensor(plan, where, target, weights)
            else:
                entries[name] = _entry(plan, where, target, weights)
        except unless_interrupt(Exception) as error:
            blame(where, error)
    if is_plain:
        return

    loaded = copy.copy(state)  # keeps the metadata that load_state_dict reads
    twins = {_identity(state[name]): entry for name, entry in entries.items()}
    for name, value in state.items():
        if may_rename and name in missing:
            del loaded[name]
        else:
            loaded[name] = entries[name] if name in entries else twins.get(_identity(value), value)
    loaded.update({name: _kept(source[name]) for name in surplus})

    def load() -> None:
        if unmatched.strict or not surplus:
            _load(module, loaded)
        else:  # Only the module can tell which names are left over once it has renamed some.
            left = _load(module, loaded, strict=False)
            lacked = getattr(left, "missing_keys", missing)
            unmatched.check(path, lacked, getattr(left, "unexpected_keys", surplus))

    unmatched = plan.unmatched  # A change that referred to its plan would keep the weights alive.
    plan.loads.append(Load(path, load, functools.partial(_back_up, module)))


def _is_lazy(value: Any) -> bool:
    return bool(sys.modules["torch"].nn.parameter.is_lazy(value))


def _has_shape(value: Any, shape: Any) -> bool:
    return is_tensor(value) and not _is_lazy(value) and value.shape == shape


def _identity(value: Any) -> Any:
    """Equal for the entries of a state dict that are one tensor."""
    if is_tensor(value) and is_dense(value) and value.data_ptr():
        return value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
    return id(value) if is_tensor(value) else object()


def _missing(state: dict[str, Any], pairs: dict[str, Any]) -> list[str]:
    """The entries that get no weights, not even under the other name of a tied tensor."""
    # Like `load_state_dict`, this lets a batch norm do without its count of batches.
    needed = (name for name in state if not name.endswith("num_batches_tracked"))
    if not (missing := [name for name in needed if name not in pairs]):
        return []
    filled = {_identity(value) for name, value in state.items() if name in pairs}
    return [name for name in missing if _identity(state[name]) not in filled]


def _entry(plan: Plan, path: str, target: Any, source: Any) -> Any:
    """What `load_state_dict` is given for one name. It judges shapes itself, as it may resize."""
    if not is_tensor(target):
        return leaves.owned(source)
    if target.is_meta or not _is_lazy(target):
        leaves.check_tensor(path, target)
    if not (is_dense(target) or is_dtensor(target) or _is_lazy(target)):
        check_small_floats(path, target.dtype, getattr(source, "dtype", target.dtype))
        return _kept(source)
    source = leaves.as_elements(path, source)
    check_cast(path, target.dtype, source)
    if _has_shape(target, source.shape):
        plan.writes.append(Write(path, target, source))
        if is_dtensor(target):
            leaves.copy_into(sharded := sys.modules["torch"].empty_like(target), source)
            return sharded
    return _kept(source)


def _kept(source: Any) -> Any:
    """A hook may keep what it is given, or change it."""
    source = leaves.owned(source)
    is_array = isinstance(source, np.ndarray) or is_jax_array(source)
    return as_tensor(np.asarray(source)) if is_array else source


def _tensors_of(module: Any) -> list[Any]:
    return [*module.parameters(), *module.buffers()]


def _load(module: Any, state: Any, strict: bool = True) -> Any:
    with leaves.writing_to([tensor for tensor in _tensors_of(module) if not _is_lazy(tensor)]):
        # A module may override this method with one that takes no `strict`.
        return module.load_state_dict(state, **({} if strict else {"strict": False}))


def _back_up(module: Any) -> Change:
    """Loading the old state is not enough, since the code that has failed may fail again."""
    tables = [
        (table, dict(table))
        for each in module.modules()
        for table in (vars(each), each._parameters, each._buffers)
        if isinstance(table, dict)
    ]
    extras = [
        (each, copy.deepcopy(each.get_extra_state()))
        for each in module.modules()
        if not _is_harmless(type(each).get_extra_state)
    ]
    tensors, copies = [], {}
    for tensor in _tensors_of(module):
        content = None if _is_lazy(tensor) else tensor.detach().clone()
        tensors.append((tensor, type(tensor), tensor.data, content))
        copies[_identity(tensor)] = tensor if content is None else content
    state = module.state_dict()
    for name, value in state.items():
        state[name] = copies[key] if (key := _identity(value)) in copies else copy.deepcopy(value)

    def restore() -> None:
        with ignoring(Exception):
            _load(module, state)
        for each, extra in extras:
            with ignoring(Exception):
                each.set_extra_state(copy.deepcopy(extra))
        for table, entries in tables:
            table.update(entries)
            for name in table.keys() - entries.keys():
                del table[name]
        for tensor, kind, memory, content in tensors:
            if content is None or tensor.shape != content.shape:
                tensor.data = memory
                tensor.__class__ = kind
            if content is not None:
                with leaves.writing_to([tensor]):
                    tensor.copy_(content)

    return restore
