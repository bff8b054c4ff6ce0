"""Values of every kind that the codec takes, with arbitrary bits and strides."""

import dataclasses
import math
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import rl_transport as rt

seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


@dataclasses.dataclass(frozen=True)
class Transition:
    observation: Any
    reward: Any


class Span(NamedTuple):
    first: Any
    last: Any


rt.register_type(Transition, "tests.Transition")
rt.register_type(Span, "tests.Span")

plain_dtypes = st.one_of(hnp.scalar_dtypes(), hnp.byte_string_dtypes())
dtypes = st.one_of(plain_dtypes, hnp.array_dtypes(plain_dtypes, allow_subarrays=True, max_size=3))
shapes = st.one_of(
    hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4),
    st.sampled_from([(4095,), (4096,), (70, 70), (3, 40, 50)]),
)
layouts = st.sampled_from(
    [
        lambda array: array,
        lambda array: array.T,
        lambda array: array[::-1] if array.ndim else array,
        lambda array: array[..., 1::2] if array.ndim else array,
        lambda array: np.broadcast_to(array, (2, *array.shape)),
    ]
)


@st.composite
def arrays(draw, dtypes=dtypes, shapes=shapes):
    dtype, shape, offset = draw(dtypes), draw(shapes), draw(st.integers(0, 1))
    noise = np.random.default_rng(draw(st.integers(0, 2**16)))
    memory = bytearray(noise.bytes(offset + math.prod(shape) * dtype.itemsize))
    return draw(layouts)(np.ndarray(shape, dtype, memory, offset))


any_text = st.text(st.characters(exclude_categories=()), max_size=20)
keys = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.sampled_from([-(2**63) - 1, -(2**63), 2**63, 2**64 - 1, 2**64, -(2**200)]),
    st.floats(),
    any_text,
    st.binary(max_size=20),
)
numpy_scalars = hnp.scalar_dtypes().flatmap(hnp.from_dtype)
small_arrays = arrays(shapes=hnp.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=4))
leaves = st.one_of(
    keys,
    numpy_scalars,
    small_arrays,
    hnp.arrays(hnp.unicode_string_dtypes(), 2),
    st.lists(st.integers() | st.floats() | st.booleans(), min_size=9, max_size=12),
    any_text.map(lambda text: text * 200),
    st.binary(max_size=20).map(lambda data: data * 200),
)


def _containers(children):
    mappings = st.dictionaries(keys | st.integers(0, 9).map(np.int32), children, max_size=4)
    return st.one_of(
        st.lists(children, max_size=4),
        st.lists(children, max_size=4).map(tuple),
        mappings,
        mappings.map(OrderedDict),
        st.builds(Transition, children, children),
        st.builds(Span, children, children),
    )


values = st.recursive(leaves, _containers, max_leaves=10)
