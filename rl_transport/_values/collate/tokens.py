"""Finding out how many tokens each row has, and along which axis each of its fields holds them."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from rl_transport._values.collate.leaves import as_arrays
from rl_transport._values.collate.structure import shown, zip_leaves
from rl_transport._values.containers import Path

# The number of an image's patches may equal that of the tokens by chance, so shapes cannot tell.
_IMAGE = re.compile("pixel_values|grid_thw")
_MEDIA = re.compile("pixel|image|video|audio|grid")


class Field(NamedTuple):
    """What all rows have under one path."""

    path: Path
    leaves: Sequence[Any]
    arrays: list[Any]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of the arrays that are not empty."""
        return [shape for array in self.arrays if 0 not in (shape := tuple(array.shape))]

    @property
    def may_be_ids(self) -> bool:
        return str(self.arrays[0].dtype).removeprefix("torch.").startswith("int")

    @property
    def is_flat(self) -> bool:
        """Whether each row is one sequence, maybe behind the batch axis that a tokenizer adds."""
        is_wrapped = all(math.prod(shape) == shape[-1] for shape in self.shapes)
        return self.arrays[0].ndim == 1 or (self.may_be_ids and is_wrapped)

    def lengths(self, axis: int) -> list[int]:
        return [array.shape[axis] for array in self.arrays]


def _is_named(path: Path, words: re.Pattern[str]) -> bool:
    return any(isinstance(key, str) and words.search(key) for key in path)


def is_image(path: Path) -> bool:
    """Whether it is one of the fields in which transformers' processors return images."""
    return _is_named(path, _IMAGE)


def fields_with_axes(rows: list[Any]) -> list[Field]:
    """The fields in which every row has an array, apart from images."""
    fields = []

    def note(leaves: Sequence[Any], path: Path) -> Any:
        try:
            arrays = None if is_image(path) else as_arrays(leaves, path)
        except ValueError:
            if not _is_named(path, _MEDIA):  # a row's images may differ in size
                raise
            arrays = None
        if arrays is not None and any(array.ndim for array in arrays):
            if (single := next((n for n, a in enumerate(arrays) if not a.ndim), None)) is not None:
                raise ValueError(f"{shown(path)} is a single value in row {single}, and not in all")
            if len({array.ndim for array in arrays}) == 1:
                fields.append(Field(path, leaves, arrays))
            elif not _is_named(path, _MEDIA):
                raise ValueError(f"{shown(path)} has more axes in some rows than in others")
        return leaves[0]  # what is built from these is not used

    zip_leaves(rows, note)
    return fields


def count_tokens(fields: list[Field]) -> tuple[Field, list[int]]:
    """The field that says most plainly how long the rows are, and those lengths."""
    if not fields:
        raise ValueError("the rows have no array that all of them share, so nothing can be joined")
    plainest = min(
        fields,
        key=lambda each: (_is_named(each.path, _MEDIA), not each.is_flat, not each.may_be_ids),
    )
    if plainest.is_flat:
        return plainest, [math.prod(array.shape) for array in plainest.arrays]
    shapes = plainest.shapes
    firsts = {shape[0] for shape in shapes}
    has_fixed_first_axis = firsts == {1} or (len(firsts) == 1 and len(set(shapes)) > 1)
    has_ids_across = plainest.may_be_ids and all(shape[0] < shape[-1] for shape in shapes)
    if has_fixed_first_axis or has_ids_across:
        raise ValueError(
            f"cannot tell how many tokens {shown(plainest.path)} has from the shape {shapes[0]}. "
            "Give each row a field that is one sequence, such as its token ids joined end to end"
        )
    return plainest, plainest.lengths(0)


def token_axis(field: Field, counted: Field, lengths: list[int]) -> int | None:
    """The axis along which to join a field, or None if it is not about tokens."""
    ndim, is_media = field.arrays[0].ndim, _is_named(field.path, _MEDIA)
    axes: list[int]
    if field.is_flat:
        axes = [ndim - 1]
    elif is_media or not counted.is_flat:
        axes = [0]
    else:
        axes = [axis for axis in range(ndim) if not axis or _varies_only_along(field, axis)]
        if (
            len(set(lengths) - {0}) > 1
            and sum(field.lengths(n) == lengths for n in range(ndim)) > 1
        ):
            raise ValueError(
                f"{shown(field.path)} has the tokens along several axes, so its rows cannot be "
                "joined end to end; keys=[...] selects the other fields"
            )
    if fitting := [axis for axis in axes if field.lengths(axis) == lengths]:
        # Three tokens make positions of the shape (3, 3).
        return fitting[-1] if "position" in str(field.path) else fitting[0]
    holds_no_tokens = ndim > 1 and not field.may_be_ids and counted.is_flat and counted.may_be_ids
    if is_media or holds_no_tokens:
        return None
    row = next(n for n, own in enumerate(field.lengths(axes[0])) if own != lengths[n])
    shape = tuple(field.arrays[row].shape)
    raise ValueError(
        f"in row {row}, {shown(counted.path)} has length {lengths[row]} and {shown(field.path)} "
        f"has {shape[0] if ndim == 1 else f'the shape {shape}'}. The arrays of a row must have one "
        "length; keys=[...] selects some"
    )


def _varies_only_along(field: Field, axis: int) -> bool:
    return len({shape[:axis] + shape[axis + 1 :] for shape in field.shapes}) <= 1
