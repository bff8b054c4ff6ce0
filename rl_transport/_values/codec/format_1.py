"""Reading a header of format 1, in which every container is a msgpack array with a tag."""

import struct
from collections import OrderedDict
from typing import Any

import msgpack

from rl_transport._base.interrupts import unless_interrupt
from rl_transport._values.codec import frame as f
from rl_transport._values.codec.blame import malformed
from rl_transport._values.codec.builder import Builder, dtype_of
from rl_transport._values.codec.header import check_lengths, unpacking_fault

PREFIX = struct.Struct("<3sBI")  # magic, format, header length

_PARTS = (1, 1, 2, 2, 1, 2, 2, 3, 2, 1, 1, 1, 2, 1)  # how many follow each tag
_UNHASHABLE = (f.LIST, f.PLAIN_LIST, f.DICT, f.ORDERED_DICT, f.ARRAY)


def tree_of(header: bytes) -> Any:
    try:
        check_lengths(header)
        return msgpack.unpackb(
            header, use_list=False, unicode_errors="surrogatepass", max_map_len=0, max_ext_len=0
        )
    except unless_interrupt(ValueError, msgpack.UnpackException) as error:
        raise unpacking_fault(error) from None


def value_of(node: Any, builder: Builder, depth: int = 0) -> Any:
    if (tag := _tag_of(node)) is None:
        return node
    if depth > f.MAX_DEPTH:
        raise malformed(f"it is nested more than {f.MAX_DEPTH} deep")

    def values(nodes: Any) -> list[Any]:
        if type(nodes) is not tuple:
            raise malformed("a container has no list of children")
        return [value_of(child, builder, depth + 1) for child in nodes]

    if tag in (f.LIST, f.PLAIN_LIST, f.TUPLE):
        return tuple(values(node[1])) if tag == f.TUPLE else values(node[1])
    if tag in (f.DICT, f.ORDERED_DICT):
        keys, children = values(node[1]), values(node[2])
        if len(keys) != len(children) or not all(map(_may_be_key, node[1])):
            raise malformed("a dict has no valid keys")
        kind = dict if tag == f.DICT else OrderedDict
        return builder.mapping(kind, list(zip(keys, children, strict=True)))
    if tag in (f.ARRAY, f.SCALAR):
        dtype = dtype_of(value_of(node[1], builder, depth))
        return (builder.array if tag == f.ARRAY else builder.scalar)(dtype, node[2])
    if tag == f.PARAMETER:
        if _tag_of(node[1]) != f.TENSOR:
            raise malformed("a parameter holds no tensor")
        name, shape, uuid = node[1][1:]
        return builder.parameter(name, shape, uuid, node[2])
    if tag == f.REGISTERED:
        return builder.registered(node[1], value_of(node[2], builder, depth + 1))
    if tag == f.TENSOR:
        return builder.tensor(*node[1:])
    if tag == f.BIG_INTEGER:
        return builder.big_integer(node[1])
    return {f.BYTES: builder.raw, f.TEXT: builder.text, f.PICKLE: builder.pickled}[tag](node[1])


def _tag_of(node: Any) -> int | None:
    if type(node) in (type(None), bool, int, float, str, bytes):
        return None
    if type(node) is not tuple or not node or type(tag := node[0]) is not int:
        raise malformed("its header has a node of no known kind")
    if not 0 <= tag < len(_PARTS) or len(node) - 1 != _PARTS[tag]:
        raise malformed("its header has a node with the wrong number of parts")
    return tag


def _may_be_key(node: Any) -> bool:
    if type(node) is not tuple:
        return True
    return all(map(_may_be_key, node[1])) if node[0] == f.TUPLE else node[0] not in _UNHASHABLE
