"""PIL images, as their pixels. One that was opened from a file arrives as a plain image."""

import importlib
from typing import Any

import numpy as np

from rl_transport._values.codec.composites.composite import Composite

_PLAIN = (bool, int, float, str, bytes)


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else type(value) in _PLAIN


def _encode(image: Any) -> Any:
    pixels = np.frombuffer(image.tobytes(), np.uint8)  # first, since it loads the rest too
    palette = image.palette
    return {
        "mode": image.mode,
        "size": list(image.size),
        "pixels": pixels,
        "palette": palette and [bytes(image.getpalette(palette.mode)), palette.mode],
        # It says which colour is transparent, but some file formats also keep objects in it.
        "info": {key: value for key, value in image.info.items() if _is_plain(value)},
    }


def _decode(state: Any) -> Any:
    (width, height), pixels = state["size"], state["pixels"]
    # PIL makes room for the stated size before it looks at the pixels.
    if max(width * height, width, height) > max(8 * pixels.nbytes, 2**16):
        raise ValueError("it has too few pixels for its size")
    image = importlib.import_module("PIL.Image").frombytes(state["mode"], (width, height), pixels)
    if state["palette"]:
        image.putpalette(*state["palette"])
    image.info = dict(state["info"])
    return image


COMPOSITES = (Composite("PIL.Image", _encode, _decode, ("PIL.Image",)),)
