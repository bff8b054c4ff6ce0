"""A value with stand-ins for all that would need an import or run code, for tools that look on."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rl_transport._base.errors import CodecError
from rl_transport._values.codec import frame as f
from rl_transport._values.codec.blame import malformed
from rl_transport._values.codec.builder import check_instance, checked_tensor, element_count
from rl_transport._values.codec.header import HeaderReader

_BITS = re.compile(r"\d{1,3}")
_NUMPY_KINDS = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")
_KNOWN_WIDTHS = re.compile(r"bool|(u?int|b?float|complex)(8|16|32|64|128)|float8_\w+")
NOTHING: Any = object()


@dataclass(eq=False)
class StandIn:
    """Describes a part of a value that is not built, such as an array or an instance."""

    type: str
    details: dict[str, Any] = field(default_factory=dict)
    content: Any = NOTHING
    """The state of an object, or the number in a tensor without axes."""


class Sketch(HeaderReader):
    """If `data` is None, it reads the header alone, and all that has a buffer is a stand-in."""

    makes_views = has_pickle = False
    shared = True
    guessed_dtype: str | None = None
    """A torch dtype whose width is a guess, so that a wrong size of frame proves nothing."""

    @property
    def gpu_size(self) -> int:
        return f.MAX_FRAME if self.data is None else super().gpu_size

    def check_size(self) -> None:
        if self.data is not None:
            super().check_size()

    def size_fault(self, reason: str) -> CodecError:
        if self.guessed_dtype is None:
            return malformed(reason)
        return CodecError(f"the size of torch's {self.guessed_dtype[:40]!r} is not known")

    def _buffer(self, kind: str, size: Any) -> StandIn:
        self.claim(size)
        return StandIn(kind, {"bytes": size})

    def raw(self, size: Any) -> Any:
        return self._buffer("bytes", size) if self.data is None else super().raw(size)

    def text(self, size: Any) -> Any:
        return self._buffer("str", size) if self.data is None else super().text(size)

    def pickled(self, size: Any) -> Any:
        self.has_pickle = True
        return self._buffer("pickle", size)

    def registered(self, name: Any, state: Any) -> Any:
        if type(name) is not str:
            raise malformed("a registered type has no name")
        return StandIn(name, content=state)

    def instance(self, name: Any, form: Any, fields: Any, others: Any, may_import: Any) -> Any:
        check_instance(name, form, others, may_import)
        return StandIn(name.replace(":", "."), content=fields)

    def array(self, dtype: Any, shape: Any) -> Any:
        if self.data is not None:
            return super().array(dtype, shape)
        self.claim(element_count(shape) * dtype.itemsize)
        return StandIn("ndarray", {"dtype": dtype_name(dtype), "shape": list(shape)})

    def scalar(self, dtype: Any, raw: Any) -> Any:
        if isinstance(raw, StandIn):
            return StandIn(f"numpy.{dtype_name(dtype)}")
        return super().scalar(dtype, raw)

    def tensor(self, name: Any, shape: Any, uuid: Any) -> Any:
        count = checked_tensor(name, shape, uuid)
        if not _KNOWN_WIDTHS.fullmatch(name):
            self.guessed_dtype = name
        bits = _BITS.search(name)  # torch names each dtype by its width, except bool
        size = count * max(1, int(bits[0]) // 8 if bits else 1)
        start = size and (self.claim(size) if uuid is None else self.claim_on_gpu(size))
        found = StandIn("Tensor", {"dtype": name, "shape": list(shape), "gpu": uuid is not None})
        if self.data is not None and not shape:
            start += 0 if uuid is None else self.gpu_start
            raw = bytes(self.data[start : start + size])
            if name == "bfloat16":  # the upper half of a float32
                found.content = np.frombuffer(bytes(2) + raw, "<f4")[0]
            elif _NUMPY_KINDS.fullmatch(name):
                found.content = np.frombuffer(raw, name)[0]
        return found

    def _as_parameter(self, tensor: Any, requires_grad: bool) -> Any:
        tensor.type = "Parameter"
        return tensor


def dtype_name(dtype: Any) -> str:
    return "structured" if dtype.names else str(dtype)
