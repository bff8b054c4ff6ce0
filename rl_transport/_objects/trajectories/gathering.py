"""Making windows and transitions from the rows at which they start."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_transport._base.arguments import real
from rl_transport._objects.trajectories.chunks import TERMINATED
from rl_transport._objects.trajectories.episodes import NOWHERE
from rl_transport._objects.trajectories.fields import Field
from rl_transport._objects.trajectories.layout import Layout
from rl_transport._objects.trajectories.starts import Query
from rl_transport._objects.trajectories.store import Frames, Store
from rl_transport._values.codec import buffers
from rl_transport._values.codec.compression import decompress
from rl_transport._values.containers import Path


class Sample:
    """Windows or transitions. `keys`, `versions` and `probabilities` are of their first steps.

    A step without a version has -1. Only windows have `mask`, `is_first`, `is_last` and
    `is_terminal`, each of the shape (count, length).
    """

    data: Any
    keys: NDArray[np.int64]
    versions: NDArray[np.int64]
    probabilities: NDArray[np.float64]
    mask: NDArray[np.bool_]
    is_first: NDArray[np.bool_]
    is_last: NDArray[np.bool_]
    is_terminal: NDArray[np.bool_]

    def importance(self, beta: float) -> NDArray[np.float32]:
        """Weights that correct for the sampler, scaled so that this sample's largest is 1."""
        ratios = self.probabilities.min() / self.probabilities
        weights: NDArray[np.float32] = (ratios ** real("beta", beta)).astype(np.float32)
        return weights

    def __len__(self) -> int:
        return len(self.keys)

    def __repr__(self) -> str:
        return f"<Sample of {len(self)} {'windows' if hasattr(self, 'mask') else 'transitions'}>"


Finish = Callable[[Any], Any]
"""Gives a sample's data for a device. It unpacks frames, and needs no lock on the store."""


def _take(store: Store, number: int, at: Any, has_gaps: bool) -> Callable[[], Any]:
    """A field's rows at these positions, with zeros for NOWHERE."""
    column, field = store.columns[number], store.layout.fields[number]
    if isinstance(column, Frames):
        flat = at.reshape(-1)
        blocks, places = column.blocks[flat], column.places[flat]
        blocks[flat == NOWHERE] = None
        forms = store.frame_fields[number]
        return lambda: _unpack(field, forms, blocks, places).reshape(*at.shape, *field.shape)
    rows = column.take(at, 0)
    if has_gaps:
        rows[at == NOWHERE] = 0
    return lambda: rows


def _unpack(field: Field, forms: list[Field], blocks: Any, places: Any) -> Any:
    """Each block is unpacked once, and copied from while it is in the CPU's cache."""
    size, listed = field.size, blocks.tolist()
    flat = buffers.allocate(len(listed) * size)
    target, block, frames = flat.data, False, memoryview(b"")
    order = np.argsort(np.fromiter(map(id, listed), np.int64, len(listed)), kind="stable")
    for row, (place, rows, form) in zip(order.tolist(), places[order].tolist(), strict=True):
        if listed[row] is not block:
            block = listed[row]
            if block is None:
                frames = memoryview(bytes(size))
            elif (written := forms[form]).dtype == field.dtype:
                frames = memoryview(decompress(block, rows * size))
            else:
                narrow = np.frombuffer(decompress(block, rows * written.size), written.storage)
                frames = field.converted(narrow, written).view(np.uint8).data
        start = 0 if block is None else place * size
        target[row * size : (row + 1) * size] = frames[start : start + size]
    return flat.view(field.storage)


def _following(store: Store, at: Any, count: int, crosses_episodes: bool = False) -> Any:
    """Each position and the `count` after it, as far as there are any."""
    rows = np.empty((count + 1, len(at)), np.intp)
    rows[0] = at
    for step in range(count):
        at = rows[step]
        later = store.successors[at]
        if not crosses_episodes:
            later[at == NOWHERE] = NOWHERE
        elif (has_ended := later == NOWHERE).any():
            later[has_ended] = store.sequels(store.episodes[at[has_ended]])
        rows[step + 1] = later
    return rows


def windows(store: Store, at: Any, sample: Sample, length: int, crosses_episodes: bool) -> Finish:
    rows = np.ascontiguousarray(_following(store, at, length - 1, crosses_episodes).T)
    if crosses_episodes:
        episodes, index = store.episodes[rows], store.indices[rows]
    else:
        episodes, index = store.episodes[at, None], store.indices[at, None] + np.arange(length)
    endings = store.table.endings[episodes]
    sample.mask, sample.is_first = rows != NOWHERE, index == 0
    sample.is_last = (index == store.table.rows(episodes) - 1) & (endings != 0)
    sample.is_terminal = sample.is_last & (endings & TERMINATED != 0)
    layout, has_gaps = store.layout, not sample.mask.all()
    taken = [_take(store, number, rows, has_gaps) for number in range(len(layout.fields))]

    def finish(device: Any) -> Any:
        leaves = {n: field.typed(taken[n](), device) for n, field in enumerate(layout.fields)}
        return layout.finished(layout.nested(leaves), rows.shape)

    return finish


def check_transitions(layout: Layout, obs: Path, reward: Path) -> None:
    names = list(dict.fromkeys(field.path[0] for field in layout.fields))
    for option, path in (("obs_key", obs), ("reward_key", reward)):
        if not layout.below(path):
            known = names if len(path) == 1 else [field.path for field in layout.fields]
            raise ValueError(
                f"transitions need the field {path[0] if len(path) == 1 else path!r}; the steps "
                f"have only {known}. Name the right one with {option}"
            )
    for name in ("next_obs", "discount"):
        if name in names:
            raise ValueError(
                f"transitions make the field {name!r} themselves, so steps must not have it; "
                "rename it, or draw with sample()"
            )
    for field in (layout.fields[number] for number in layout.below(reward)):
        if not field.is_native or field.rows_in_a_block:
            raise ValueError(
                f"transitions need {field.shown()} to be a number or a small NumPy-like array"
            )


def _stacked(store: Store, at: Any, stack: int) -> Any:
    """Positions of the frames up to each of these, with an episode's first one repeated."""
    rows = np.empty((len(at), stack), np.intp)
    rows[:, -1] = at
    for frame in reversed(range(stack - 1)):
        earlier = store.predecessors[at]
        at = rows[:, frame] = np.where((earlier == NOWHERE) | (at == NOWHERE), at, earlier)
    return rows


def _as_reward(field: Field, values: Any, device: Any) -> Any:
    """In the field's own dtype or, if that is an integer, in a float that holds it."""
    dtype = field.storage
    if dtype.kind not in "fc":
        dtype = np.promote_types(dtype, np.float32)
        field = field.with_dtype(dtype.name, dtype.itemsize)
    return field.typed(values.astype(dtype, copy=False), device)


def transitions(store: Store, at: Any, sample: Sample, query: Query, gamma: float) -> Finish:
    n_step, stack, obs, reward = query.ahead, query.behind + 1, query.obs, query.reward
    layout, episodes = store.layout, store.episodes[at]
    endings = store.table.endings[episodes]
    steps_left = store.table.steps[episodes] - store.indices[at]
    # Without a last observation or a termination, the final step serves only as `next_obs`.
    lacks_outcome = (endings & TERMINATED == 0) & ~store.has_last(episodes, obs)
    count = np.minimum(n_step, steps_left - lacks_outcome)
    columns = {number: store.columns[number] for number in layout.below(reward)}
    if n_step == 1:
        later = store.successors[at]
        rewards = {number: column.take(at, 0) for number, column in columns.items()}
    else:
        rows = _following(store, at, int(count.max()))
        later, ahead, rewards = rows[count, np.arange(len(at))], np.arange(len(rows) - 1), {}
        for number, column in columns.items():
            each = column.take(rows[:-1], 0)
            each[ahead[:, None] >= count] = 0
            rewards[number] = np.moveaxis(each, 0, -1) @ gamma**ahead
    discount = gamma**count * ((count < steps_left) | (endings & TERMINATED == 0))

    both = np.concatenate([at, later])
    both = both if stack == 1 else _stacked(store, both, stack)
    observed, has_gaps = layout.below(obs), bool(later.min() == NOWHERE)
    taken = {
        number: _take(store, number, both if number in observed else at, has_gaps)
        for number in range(len(layout.fields))
        if number not in rewards
    }

    def finish(device: Any) -> Any:
        fields, size = layout.fields, len(at)
        arrays = {number: take() for number, take in taken.items()}
        leaves = {n: fields[n].typed(rows[:size], device) for n, rows in arrays.items()}
        leaves.update({n: _as_reward(fields[n], sums, device) for n, sums in rewards.items()})
        following = {n: fields[n].typed(arrays[n][size:], device) for n in observed}
        data = layout.nested(leaves)
        data["next_obs"] = layout.nested(following, obs)
        data["discount"] = _as_reward(fields[min(rewards)], discount, device)
        return layout.finished(data, (size,))

    return finish
