"""Types of Python and of other libraries, which travel like types that are always registered.

They are recognised by the names of their classes, so no library is imported until a value needs it.
"""

import functools
from typing import Any

from rl_transport._values.codec.composites import array_types, images, standard_types, torch_types
from rl_transport._values.codec.composites.array_types import for_dtype
from rl_transport._values.codec.composites.composite import Composite

__all__ = ["Composite", "by_name", "for_dtype", "for_type", "short_name"]

by_name = {
    composite.name: composite
    for module in (standard_types, array_types, torch_types, images)
    for composite in module.COMPOSITES
}
_exact = {name: each for name, each in by_name.items() if not each.bases}
_by_base = {base: each for each in by_name.values() for base in each.bases}


def short_name(kind: Any) -> str:
    """The package and the name of a class. Libraries move classes between their own modules."""
    return f"{str(kind.__module__).partition('.')[0]}.{kind.__qualname__}"


@functools.lru_cache(maxsize=1024)
def for_type(kind: Any) -> Composite | None:
    names = list(map(short_name, kind.__mro__))
    return _exact.get(names[0]) or next(filter(None, map(_by_base.get, names)), None)
