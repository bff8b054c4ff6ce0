"""Pairing the target's names with those of the weights, whatever wrappers either side has."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from rl_transport._objects.weights.fill.misfits import Misfit, wrong_kind
from rl_transport._values.containers import is_tensor, is_uneven, tensor_dict_in

# What torch.compile, activation checkpointing and FSDP put into a name.
_WRAPPERS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
# DDP puts in "module", which may also be the name of a real part of the model.
_POSSIBLE_WRAPPERS = _WRAPPERS | {"module"}


def pair_names(ours: Collection[Any], theirs: Collection[Any]) -> dict[Any, Any]:
    """For each name of the target that the weights have too, their name for it."""
    if len(ours) == len(theirs) and all(name in theirs for name in ours):
        return {name: name for name in ours}
    their_groups, pairs = _by_bare_name(theirs), {}
    for bare, group in _by_bare_name(ours).items():
        pairs.update(_pair_group(group, their_groups.get(bare, [])))
    return {name: pairs[name] for name in ours if name in pairs}


def _without(wrappers: Collection[str], name: Any) -> Any:
    if not isinstance(name, str):
        return name
    *parents, last = name.split(".")
    return ".".join([*(parent for parent in parents if parent not in wrappers), last])


def _by_bare_name(names: Iterable[Any]) -> dict[Any, list[Any]]:
    groups = defaultdict(list)
    for name in names:
        groups[_without(_POSSIBLE_WRAPPERS, name)].append(name)
    return groups


def _pair_group(ours: list[Any], theirs: list[Any]) -> dict[Any, Any]:
    """Pairs names that differ only in what may be wrappers."""
    if len(ours) == len(theirs) == 1:
        return {ours[0]: theirs[0]}
    if len(ours) != len(theirs):
        known = {_without(_WRAPPERS, name): name for name in theirs}
        return {name: known[bare] for name in ours if (bare := _without(_WRAPPERS, name)) in known}
    # A wrapper is in all of a side's names, so only what follows their common start counts.
    known = dict(zip(_endings(theirs), theirs, strict=True))
    return {
        name: known[end] for name, end in zip(ours, _endings(ours), strict=True) if end in known
    }


def _endings(names: list[str]) -> list[tuple[str, ...]]:
    split = [_without(_WRAPPERS, name).split(".") for name in names]
    shared = next((at for at, words in enumerate(zip_longest(*split)) if len(set(words)) > 1), 0)
    return [tuple(words[shared:]) for words in split]


class Unmatched:
    """The names that only one side has, anywhere in a target.

    Without `strict`, one side may be a part of the other. If each has names of its own, they are
    different models, and filling what they share would give a third.
    """

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.missing: list[str] = []
        self.surplus: list[str] = []

    def check(self, path: str, missing: Sequence[Any], surplus: Sequence[Any]) -> None:
        """`missing` are the names that the target needs and the weights lack."""
        if self.strict and (missing or surplus):
            raise Misfit(
                f"{path} does not match the weights: only it has {missing[:5]}, and only they "
                f"have {surplus[:5]}"
            )
        self.missing += [f"{list(missing[:5])} in {path}"] if missing else []
        self.surplus += [f"{list(surplus[:5])} for {path}"] if surplus else []
        if self.missing and self.surplus:
            raise Misfit(
                f"into does not match the weights: only it has {self.missing[0]}, and only they "
                f"have {self.surplus[0]}. One side's names must all be among the other's"
            )


def unpaired(names: Iterable[Any], paired: Iterable[Any]) -> list[Any]:
    taken = set(paired)
    return [name for name in names if name not in taken]


def dotted(path: str, tree: Any, whole: Collection[Any] = ()) -> dict[Any, Any]:
    """Nested mappings or TensorDicts as one dict with names such as "layers.0.weight".

    The entries that have one of the names in `whole` are not taken apart.
    """
    if not isinstance(tree, Mapping) and tensor_dict_in(tree) is None:
        raise wrong_kind(path, "has names", tree)
    if isinstance(tree, dict) and all(map(is_tensor, tree.values())):
        return tree
    flat: dict[Any, Any] = {}
    bare_names: set[Any] = set()

    def add(prefix: str, entries: Any) -> None:
        if is_uneven(entries):
            raise Misfit(f"{path} must be a lazy stack on both sides, since its members differ")
        for key, value in entries.items():
            name = f"{prefix}{key}" if prefix else key
            inner = value if isinstance(value, Mapping) else tensor_dict_in(value)
            if inner is not None and not bare_names:
                bare_names.update(_by_bare_name(whole))
            if inner is not None and _without(_POSSIBLE_WRAPPERS, name) not in bare_names:
                add(f"{name}.", inner)
            elif flat.setdefault(name, value) is not value:
                raise Misfit(f"{path} has two entries that are both called {name!r}")

    add("", tree if isinstance(tree, Mapping) else tensor_dict_in(tree))
    return flat
