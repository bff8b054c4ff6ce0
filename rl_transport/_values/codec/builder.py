"""Making the values that a header names, from the buffers of its frame. Both formats use it."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype

from rl_transport._base.errors import CodecError
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._values.codec import classes, composites, gpu, pickling, registry
from rl_transport._values.codec import frame as f
from rl_transport._values.codec.blame import blame_reader, malformed
from rl_transport._values.codec.composites import MAX_COLLISIONS, check_collisions

SPLIT_ABOVE = 2**20
_NUMPY_DTYPES = {dtype.name: dtype for dtype in f.COMMON_DTYPES}
_DTYPE = re.compile(r"[<>|][biufcmMSUV]\d{1,9}(\[(?!0)\w{1,12}\])?")


class Builder:
    """Buffers lie in the order in which the header names them, so none can overlap."""

    shared = allow_pickle = False
    device: Any = None
    gpu_data: Any = None
    has_run_code = False
    """Whether it has made an object of a user's class, whose methods may raise anything."""
    gpu_end = _copied = 0

    def __init__(self, data: Any) -> None:
        self.data = data
        self.end = 0
        """Where the last host buffer so far ends."""
        self.host_size = 0

    def size_fault(self, reason: str) -> CodecError:
        return malformed(reason)

    def check_size(self) -> None:
        if self.end != self.host_size or self.gpu_end != self.gpu_size:
            raise self.size_fault("its size is not what its header describes")

    def claim(self, size: Any) -> int:
        """Where the next host buffer starts."""
        if type(size) is not int or size < 0:
            raise malformed("a buffer has an impossible size")
        start = self.end + f.padding(self.end, size)
        self.end = start + size
        if self.end > self.host_size:
            raise self.size_fault("its header describes more bytes than it has")
        return start

    def claim_on_gpu(self, size: int) -> int:
        """Where the next GPU buffer starts, counted from the first."""
        start = self.gpu_end + -self.gpu_end % f.SECTION_ALIGNMENT
        self.gpu_end = start + size
        if self.gpu_end > self.gpu_size:
            raise self.size_fault("its header describes more bytes than it has")
        return start

    @property
    def gpu_start(self) -> int:
        return self.host_size + -self.host_size % f.SECTION_ALIGNMENT

    @property
    def gpu_size(self) -> int:
        if self.gpu_data is not None:
            return len(self.gpu_data)
        return 0 if len(self.data) == self.host_size else len(self.data) - self.gpu_start

    def raw(self, size: Any) -> Any:
        start = self.claim(size)
        return bytes(memoryview(self.data)[start : start + size])

    def text(self, size: Any) -> Any:
        start = self.claim(size)
        return _text(memoryview(self.data)[start : start + size], "utf-8")

    def big_integer(self, raw: Any) -> int:
        if type(raw) is not bytes:
            raise malformed("a large integer has no bytes")
        return int.from_bytes(raw, "little", signed=True)

    def mapping(self, kind: Callable[[Any], Any], entries: list[tuple[Any, Any]]) -> Any:
        if len(entries) > MAX_COLLISIONS:
            check_collisions([key for key, _ in entries])
        return kind(entries)

    def array(self, dtype: Any, shape: Any) -> Any:
        size = element_count(shape) * dtype.itemsize
        start = self.claim(size)
        try:
            array: Any = np.ndarray(shape, dtype, self.data, start)
        except unless_interrupt(Exception) as error:
            # The writer's NumPy may allow more axes.
            blame_reader(error, f"making an array with NumPy {np.__version__}")
        return self.handed_out(array, start, size)

    def handed_out(self, array: Any, start: int, size: int) -> Any:
        """What a user gets for an array that views these bytes of the frame."""
        if self.shared:
            array.setflags(write=False)
        elif self.host_size > SPLIT_ABOVE and 0 < size <= 2**16 and self._copied < 4 * 2**20:
            # Someone who keeps only the rewards should not thereby keep the pixels. It is copied
            # as bytes, since a field can have countless empty elements.
            self._copied += size
            own = np.ndarray(size, np.uint8, self.data, start).copy()
            return np.ndarray(array.shape, array.dtype, own)
        return array

    def scalar(self, dtype: Any, raw: Any) -> Any:
        if type(raw) is not bytes or len(raw) != dtype.itemsize:
            raise malformed("a scalar has the wrong number of bytes")
        if dtype.kind == "U":  # NumPy crashes on code points that do not exist
            _text(raw, "utf-32-be" if dtype.str[0] == ">" else "utf-32-le")
        return np.ndarray((), dtype, bytearray(raw))[()]

    def tensor(self, name: Any, shape: Any, uuid: Any) -> Any:
        count = checked_tensor(name, shape, uuid)
        torch, dtype = _import_torch(), torch_dtype(name)
        size = count * dtype.itemsize
        start = size and (self.claim(size) if uuid is None else self.claim_on_gpu(size))
        try:
            offset = start if uuid is None else self.gpu_start + start
            if not size:
                tensor = torch.empty(0, dtype=dtype, device="cpu").reshape(shape)
            elif uuid is not None and self.gpu_data is not None:
                tensor = self.gpu_data[start : start + size].view(dtype).reshape(shape)
            elif name in _NUMPY_DTYPES and len(shape) <= 8:  # torch's views cost far more
                tensor = torch.from_numpy(np.ndarray(shape, _NUMPY_DTYPES[name], self.data, offset))
            else:
                flat = torch.from_numpy(np.ndarray(size, np.uint8, self.data, offset))
                tensor = flat.view(dtype).reshape(shape)
        except unless_interrupt(Exception) as error:
            blame_reader(error, f"making a tensor with torch {torch.__version__}")
        return placed(tensor, uuid, self.device)

    def parameter(self, name: Any, shape: Any, uuid: Any, requires_grad: Any) -> Any:
        if type(requires_grad) is not bool:
            raise malformed("a parameter does not say whether it requires a gradient")
        return self._as_parameter(self.tensor(name, shape, uuid), requires_grad)

    def _as_parameter(self, tensor: Any, requires_grad: bool) -> Any:
        return _import_torch().nn.Parameter(tensor, requires_grad)

    def registered(self, name: Any, state: Any) -> Any:
        if type(name) is not str:
            raise malformed("a registered type has no name")
        known, shown = registry.by_name.get(name) or composites.by_name.get(name), repr(name[:200])
        if known is None:
            raise CodecError(f"the value holds a {shown}; call register_type for it here too")
        self.has_run_code = True
        try:
            return known.decode(state)
        except unless_interrupt(Exception) as error:
            blame_reader(error, f"decoding a {shown}")

    def instance(self, name: Any, form: Any, fields: Any, others: Any, may_import: Any) -> Any:
        check_instance(name, form, others, may_import)
        try:
            # Ends that both allow pickles may rely on it that a read imports what it needs.
            found = classes.find(name, form, may_import and self.allow_pickle)
            self.has_run_code = True
            return found.join(fields, others)
        except CodecError:
            raise
        except unless_interrupt(Exception) as error:
            blame_reader(error, f"decoding a {name[:200]!r}")

    def pickled(self, size: Any) -> Any:
        start = self.claim(size)
        if not self.allow_pickle:
            raise CodecError(
                "the value holds a pickle, which can run code; connect with "
                "allow_pickle=True if you trust every writer on this server"
            )
        self.has_run_code = True
        try:
            return pickling.loads(memoryview(self.data)[start : start + size])
        except unless_interrupt(Exception) as error:
            blame_reader(error, "unpickling")


def torch_dtype(name: str) -> Any:
    torch = _import_torch()
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype) or name.startswith("q"):
        raise CodecError(f"torch {torch.__version__} has no dtype {name[:40]!r}")
    return dtype


def placed(tensor: Any, uuid: str | None, device: Any) -> Any:
    """A tensor that was written from the GPU `uuid`, on the device that the reader wants."""
    if callable(device):
        device = uuid and device()
    if device is gpu.UNMOVED or (device is None and uuid is None):
        return tensor
    return gpu.move(tensor, gpu.visible().get(str(uuid), "cpu") if device is None else device)


def dtype_of(description: Any) -> Any:
    if type(description) not in (str, list) or not _is_plain(description):
        raise malformed("an array has no valid dtype")
    try:
        return descr_to_dtype(description)
    except unless_interrupt(Exception) as error:
        # The writer's NumPy or platform may have more dtypes.
        blame_reader(error, f"making a dtype with NumPy {np.__version__}")


def _is_plain(description: Any) -> bool:
    """Whether a dtype has only the spellings that a writer uses. Some others crash NumPy."""
    if type(description) is list:
        return all(
            type(field) is tuple
            and len(field) in (2, 3)
            and _is_plain(field[1])
            and all(map(_is_shape, field[2:]))
            for field in description
        )
    if type(description) is tuple:  # an element type and a shape
        return len(description) == 2 and _is_plain(description[0]) and _is_shape(description[1])
    return type(description) is str and _DTYPE.fullmatch(description) is not None


def _is_shape(shape: Any) -> bool:
    if type(shape) not in (tuple, list) or len(shape) > 64:
        return False
    for length in shape:  # noqa: SIM110 (a generator is slower, and this runs for every array)
        if type(length) is not int or not 0 <= length < 2**64:
            return False
    return True


def element_count(shape: Any) -> int:
    if not _is_shape(shape):
        raise malformed("an array has no valid shape")
    return int(math.prod(shape))


def checked_tensor(name: Any, shape: Any, uuid: Any) -> int:
    """Returns how many elements it has."""
    if type(name) is not str or not (uuid is None or type(uuid) is str):
        raise malformed("a tensor has no valid dtype or GPU")
    return element_count(shape)


def check_instance(name: Any, form: Any, others: Any, may_import: Any) -> None:
    if (type(name), type(form), type(may_import)) != (str, str, bool):
        raise malformed("an instance does not name its class")
    if others is not None and type(others) is not dict:
        raise malformed("an instance's attributes have no names")


def _text(raw: Any, encoding: str) -> str:
    try:
        return str(raw, encoding, "surrogatepass")
    except unless_interrupt(UnicodeDecodeError):
        raise malformed(f"it holds text that is not {encoding}") from None


def _import_torch() -> Any:
    try:
        import torch
    except unless_interrupt(Exception) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            raise CodecError("the value holds torch tensors, and torch is not installed") from None
        blame_reader(error, "the value holds torch tensors, and importing torch")
    return torch
