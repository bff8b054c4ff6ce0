"""The structure of a version that is in pieces, read from its manifest alone."""

from typing import Any

from rl_transport._objects.weights import manifest as m
from rl_transport._payload import chunks
from rl_transport._payload.record import Location, unpack_record
from rl_transport._run.member import Member
from rl_transport._run.object_status import Preview
from rl_transport._values.codec.builder import dtype_of
from rl_transport._values.codec.decoder import read
from rl_transport._values.codec.outline import LEFT_OUT
from rl_transport._values.codec.sketch import Sketch, StandIn, dtype_name


def preview(member: Member, record: bytes) -> Preview | None:
    """None for a version that is one record. A manifest is never left in a slot."""
    data: Any = unpack_record(record)[-1]
    if isinstance(data, Location):
        (data,) = chunks.read(member, [data]) if data.carrier == "redis" else (None,)
    if data is None or not m.is_packed(data):
        return None
    manifest = m.manifest_from(m.unpack(data))
    carriers = {piece.slot.partition(":")[0] or "redis" for piece in manifest.pieces}
    return Preview(min(carriers, default="redis"), m.size_of(manifest), _nested(manifest.fields))


def _nested(fields: list[m.Field]) -> Any:
    dicts: dict[tuple[str, ...], dict[Any, Any]] = {}
    for field in fields:
        keys = read(field.path, Sketch(None))
        path, value = tuple(map(repr, keys)), _sketch_of(field)
        if field.form == m.DICT:
            dicts[path] = value
        if keys:
            dicts[path[:-1]][keys[-1]] = value
        else:
            whole = value
    return whole


def _sketch_of(field: m.Field) -> Any:
    class Completed(Sketch):
        def registered(self, name: Any, state: Any) -> Any:
            is_leaf = name == LEFT_OUT
            return _stand_in(field.leaves[state]) if is_leaf else super().registered(name, state)

    if field.form == m.LEAF:
        return _stand_in(field.leaves[0])
    if field.form == m.LONG_OUTLINE:
        return StandIn("value", {"bytes": sum(leaf.size for leaf in field.leaves)})
    return read(field.outline, Completed(None))


def _stand_in(leaf: m.Leaf) -> StandIn:
    if leaf.type == m.ARRAY:
        dtype = "structured" if isinstance(leaf.dtype, bytes) else dtype_name(dtype_of(leaf.dtype))
        return StandIn("ndarray", {"dtype": dtype, "shape": list(leaf.shape)})
    details = {"dtype": leaf.dtype, "shape": list(leaf.shape), "gpu": leaf.gpu is not None}
    return StandIn("Tensor" if leaf.type == m.TENSOR else "Parameter", details)
