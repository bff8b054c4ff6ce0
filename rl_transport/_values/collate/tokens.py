"""Finding out how many tokens each row has, and along which axis each of its fields holds them."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from rl_transport._values.collate.leaves import as_arrays
from rl_transport._values.collate.structure import zip_leaves
from rl_transport._values.containers import Path
from rl_transport._values.paths import shown_path

# An axis may have the length of the tokens by chance, so shapes alone cannot tell what a field is.
_PATCHES = re.compile("pixel_values|grid_thw")
_PICTURE = re.compile("pixel|image|img")
_MEDIA = re.compile("pixel|image|img|patches|video|audio|grid")
_ATTENTION = re.compile("^mask$|attn|attention|causal")
_TOKENS = re.compile(
    "^((input|output|prompt|response|completion)_)?(ids|token_ids|tokens)$"
    "|^(prompt|response|completion|turn|sequence)s?$"
)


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
    return _is_named(path, _PATCHES)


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
                raise ValueError(
                    f"{shown_path(path)} is a single value in row {single}, and not in all"
                )
            if len({array.ndim for array in arrays}) == 1:
                fields.append(Field(path, leaves, arrays))
            elif not _is_named(path, _MEDIA):
                raise ValueError(f"{shown_path(path)} has more axes in some rows than in others")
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
    firsts = {shape[0] for shape in plainest.shapes}
    if firsts == {1} or (len(firsts) == 1 and len(set(plainest.shapes)) > 1):
        raise _unclear(plainest)
    return plainest, plainest.lengths(0)


def token_axis(field: Field, counted: Field, lengths: list[int]) -> int | None:
    """The axis along which to join a field, or None if it is not about tokens."""
    ndim, is_media = field.arrays[0].ndim, _is_named(field.path, _MEDIA)
    if _is_one_picture(field, counted):
        return None
    if not (field.is_flat or is_media):
        _check_one_token_axis(field, lengths)
    axes: list[int]
    if field.is_flat:
        axes = [ndim - 1]
    elif is_media or not counted.is_flat:
        axes = [0]
    else:
        axes = [axis for axis in range(ndim) if not axis or _varies_only_along(field, axis)]
    if fitting := [axis for axis in axes if field.lengths(axis) == lengths]:
        if fitting == [0] and _may_be_turns(field):
            raise _unclear(field)
        # Three tokens make positions of the shape (3, 3).
        return fitting[-1] if "position" in str(field.path) else fitting[0]
    # If every row has length 1, what was counted may be a label, and these frames the sequence.
    if is_media and set(lengths) != {1}:
        return None
    row = next(n for n, own in enumerate(field.lengths(axes[0])) if own != lengths[n])
    shape = tuple(field.arrays[row].shape)
    raise ValueError(
        f"in row {row}, {shown_path(counted.path)} has length {lengths[row]} and "
        f"{shown_path(field.path)} has {shape[0] if ndim == 1 else f'the shape {shape}'}. The "
        "arrays of a row must have one length; keys=[...] selects some"
    )


def _is_one_picture(field: Field, counted: Field) -> bool:
    """Whether its first axis is a picture's height, even if that equals the number of tokens."""
    if not (counted.is_flat and field.shapes and _is_named(field.path, _PICTURE)):
        return False
    if all(len(shape) == 3 and shape[2] <= 4 < shape[1] for shape in field.shapes):
        return True  # the last axis has the colours
    is_square = all(len(shape) == 2 and shape[0] == shape[1] > 1 for shape in field.shapes)
    return is_square and _is_named(counted.path[-1:], _TOKENS)


def _check_one_token_axis(field: Field, lengths: list[int]) -> None:
    fitting = sum(field.lengths(axis) == lengths for axis in range(field.arrays[0].ndim))
    # Among rows of one length a second axis may fit by chance, so there the name decides.
    sizes = set(lengths) - {0}
    is_mask = sizes - {1} and _is_named(field.path[-1:], _ATTENTION)
    if fitting > 1 and (len(sizes) > 1 or is_mask):
        raise ValueError(
            f"{shown_path(field.path)} has the tokens along several axes, so its rows cannot be "
            "joined end to end; keys=[...] selects the other fields"
        )


def _may_be_turns(field: Field) -> bool:
    """Whether integers of the shape (few, many) may be several sequences of tokens in each row.

    A short episode of integer observations has that shape too, and its first axis does count.
    """
    is_wide = field.shapes and all(shape[0] < shape[-1] for shape in field.shapes)
    if field.is_flat or not (field.may_be_ids and is_wide):
        return False
    if field.path and isinstance(field.path[-1], str):
        return _is_named(field.path[-1:], _TOKENS)
    return isinstance(field.leaves[0], list) or len(set(field.shapes)) == 1


def _unclear(field: Field) -> ValueError:
    where, shape = shown_path(field.path), field.shapes[0]
    return ValueError(
        f"cannot tell how many tokens {where} has from the shape {shape}. "
        "Give each row a field that is one sequence, such as its token ids joined end to end"
    )


def _varies_only_along(field: Field, axis: int) -> bool:
    return len({shape[:axis] + shape[axis + 1 :] for shape in field.shapes}) <= 1
