import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import rl_transport as rt
from rl_transport._values.codec import frame as layout
from tests.codec.compare import round_trip
from tests.codec.frames import array, format_2, tag
from tests.codec.strategies import seeded


def picture(width, height):
    return Image.fromarray(
        np.random.default_rng(0).integers(256, size=(height, width, 3), dtype="u1")
    )


@settings(seeded, max_examples=80)
@given(st.sampled_from("1 L LA P PA RGB RGBA CMYK HSV I F I;16".split()), *[st.integers(1, 70)] * 2)  # noqa: SIM905
def test_an_image_keeps_its_mode_pixels_and_palette(mode, width, height):
    image = picture(width, height).convert("L" if mode == "I;16" else "RGB").convert(mode)
    assert round_trip(image) == image


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "GIF"])
def test_an_image_that_was_only_opened_travels_with_its_pixels(file_format):
    image = picture(30, 20) if file_format == "JPEG" else picture(30, 20).quantize(16)
    image.save(file := io.BytesIO(), file_format, transparency=3)
    got = round_trip(Image.open(file))
    assert got.convert("RGBA").tobytes() == Image.open(file).convert("RGBA").tobytes()


def test_an_image_cannot_claim_more_memory_than_its_frame_has():
    state = {"mode": "RGB", "size": [10**6] * 2, "pixels": array(3), "palette": None, "info": {}}
    with pytest.raises(rt.CodecError, match="too few pixels"):
        rt.loads(format_2([tag(layout.REGISTERED), "PIL.Image", state], bytes(3)))
