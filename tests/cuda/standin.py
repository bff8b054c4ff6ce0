"""A host-memory stand-in for GPUs. It shows nothing about a real driver, or about speed.

`install` replaces the functions of the driver module, and the parts of torch that the codec's gpu
module calls. A stand-in GPU tensor is a CPU tensor whose storage is marked with a UUID. Exported
memory is a shared file. What CUDA leaves undefined is written to the file `faults`, and so is a
call that would spoil another thread's graph capture.
"""

import collections
import contextlib
import mmap
import os
import secrets
import threading
import types
import weakref
from pathlib import Path

import numpy as np
import torch

from rl_transport._payload.cuda import driver
from rl_transport._values.codec import gpu

REPLACED = ("allocate", "free", "open_handle", "close_handle", "synchronize", "copy_out", "view")

RELAXED = 2

calls = collections.Counter()
contexts = set()
"""The indices of the GPUs on which CUDA would have made a context."""
moves = []
"""For each tensor that `to` has copied, the UUIDs of its old and new GPU. None is the host."""


class _Thread(threading.local):
    """What CUDA and torch keep for each thread."""

    device = 0
    capture_mode = 0

    def __init__(self):
        self.streams = {}


_thread = _Thread()


class _Stream:
    def __init__(self, standin, index):
        self._standin, self.index = standin, index

    def synchronize(self):
        self._standin.unsafe_in_captures("waiting for a stream")

    def query(self):
        return False


class _Graph:
    def __init__(self, standin):
        self._standin = standin

    def capture_begin(self):
        self._standin.capturing_thread = threading.current_thread()

    def capture_end(self):
        self._standin.capturing_thread = None

    def replay(self):
        pass


def _lives(pid):
    return Path(f"/proc/{pid}").exists()


def _importers(path):
    pids = (marker.suffix[1:] for marker in path.parent.glob(f"{path.name}.*"))
    return list(filter(_lives, pids))


def memory_in_use(directory):
    """Like a driver, counts a dead owner's memory for as long as somebody maps it."""
    total = 0
    for path in Path(directory).glob("*_*"):
        if not path.suffix and (_lives(path.name.split("_")[1]) or _importers(path)):
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_size
    return total


def _mark(tensor, uuid):
    tensor.untyped_storage().standin_gpu = uuid
    return tensor


def uuid_of(tensor):
    return getattr(tensor.untyped_storage(), "standin_gpu", None)


class _Region:
    def __init__(self, path):
        self.path = path
        self.uuid, self.owner, _ = path.name.split("_")
        with path.open("r+b") as file:
            self.map = mmap.mmap(file.fileno(), 0)
        self.address = np.frombuffer(self.map, np.uint8).ctypes.data
        self.marker = path.with_suffix(f".{os.getpid()}")
        self.opened = 0
        self.views = weakref.WeakSet()


class _Window:
    """Keeps an owner alive for as long as a tensor views the memory, as torch does."""

    def __init__(self, region, address, size, owner):
        self.region, self.owner = region, owner
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False)}


class StandIn:
    """`refuses` may hold "handles", "peers", "memory" and "start"."""

    def __init__(self, directory, uuids, refuses):
        self.directory, self.uuids, self.refuses = Path(directory), uuids, refuses
        self.regions = {}
        self.started_in = self.capturing_thread = None

    def _fault(self, text):
        with (self.directory / "faults").open("a") as file:
            print(text, file=file)

    def unsafe_in_captures(self, what):
        elsewhere = self.capturing_thread not in (None, threading.current_thread())
        if elsewhere and _thread.capture_mode != RELAXED:
            self._fault(f"{what} on {threading.current_thread().name} spoiled a graph capture")

    def uuid_at(self, index):
        if "start" in self.refuses:
            raise torch.cuda.DeferredCudaCallError("stand-in: a call failed lazily at start")
        index = _thread.device if index is None else index
        self.started_in = self.started_in or os.getpid()
        if self.started_in != os.getpid():
            raise RuntimeError("stand-in: CUDA cannot be used in a forked child")
        if index >= len(self.uuids):
            raise RuntimeError("stand-in: there is no such GPU")
        return self.uuids[index]

    def _enter(self, name, device):
        calls[name] += 1
        if self.started_in not in (None, os.getpid()):
            self._fault(f"{name} in a forked child")
        with driver._on(device):  # as each real function does, which test_driver.py checks
            self.unsafe_in_captures(name)
        return self.use(device)

    def use(self, device):
        """The UUID of a device, or None for the host."""
        if device.type != "cuda":
            return None
        uuid = self.uuid_at(device.index)
        contexts.add(self.uuids.index(uuid))
        return uuid

    def device_of(self, tensor):
        uuid = uuid_of(tensor)
        return tensor.device if uuid is None else torch.device("cuda", self.uuids.index(uuid))

    def allocate(self, device, size):
        uuid = self._enter("allocate", device)
        if "memory" in self.refuses:
            raise OSError("cuMemAlloc failed with CUDA_ERROR_OUT_OF_MEMORY")
        path = self.directory / f"{uuid}_{os.getpid()}_{secrets.token_hex(4)}"
        path.touch()
        os.truncate(path, size)
        region = _Region(path)
        self.regions[region.address] = region
        return region.address, path.name.encode().rjust(driver.HANDLE_BYTES, b"\0")

    def free(self, device, address):
        self._enter("free", device)
        region = self.regions.pop(address)
        if _importers(region.path) or region.views:
            self._fault("memory was freed while it was mapped or viewed")
        region.path.unlink()

    def open_handle(self, device, handle):
        uuid = self._enter("open_handle", device)
        path = self.directory / handle.lstrip(b"\0").decode()
        home, owner, _ = path.name.split("_")
        if int(owner) == os.getpid():
            raise OSError("cuIpcOpenMemHandle failed with CUDA_ERROR_INVALID_CONTEXT")
        if "handles" in self.refuses or not (path.exists() and _lives(owner)):
            raise OSError("cuIpcOpenMemHandle failed with CUDA_ERROR_INVALID_HANDLE")
        if home != uuid and "peers" in self.refuses:
            raise OSError("cuIpcOpenMemHandle failed with CUDA_ERROR_PEER_ACCESS_UNSUPPORTED")
        known = (region for region in list(self.regions.values()) if region.path == path)
        region = next(known, None) or _Region(path)
        self.regions[region.address] = region
        region.opened += 1
        region.marker.touch()
        return region.address

    def close_handle(self, device, address):
        self._enter("close_handle", device)
        region = self.regions[address]
        region.opened -= 1
        if not region.opened:
            if region.views:
                self._fault("a handle was closed while its memory was viewed")
            del self.regions[address]
            region.marker.unlink()

    def synchronize(self, device):
        self._enter("synchronize", device)

    def _window(self, address, size, owner=None):
        for start, region in list(self.regions.items()):
            if start <= address and address + size <= start + len(region.map):
                if not (_lives(region.owner) and region.path.exists()):
                    self._fault("memory was read after its owner had died or freed it")
                region.views.add(window := _Window(region, address, size, owner))
                return window
        self._fault("memory was used that is not mapped")
        raise OSError("stand-in: CUDA_ERROR_ILLEGAL_ADDRESS")

    def copy_out(self, device, spans):
        uuid = self._enter("copy_out", device)
        return [_mark(torch.from_numpy(np.array(self._window(*span))), uuid) for span in spans]

    def view(self, device, address, size, owner=None):
        uuid = self._enter("view", device)
        window = self._window(address, size, owner)
        if window.region.uuid != uuid:
            self._fault("a peer's memory was viewed as if it were local")
        return _mark(torch.from_numpy(np.asarray(window)), uuid)


def _keep_mark(method):
    def marked(tensor, *arguments, **options):
        return _mark(method(tensor, *arguments, **options), uuid_of(tensor))

    return marked


def _replace_tensors(standin):
    clone, copy_, to = torch.Tensor.clone, torch.Tensor.copy_, torch.Tensor.to
    empty, stack = torch.empty, torch.stack

    def move(tensor, target):
        if isinstance(target, torch.dtype):
            return _mark(to(tensor, target), uuid_of(tensor))
        uuid = standin.use(torch.device(target))
        if uuid == uuid_of(tensor):
            return tensor
        standin.unsafe_in_captures("moving a tensor")
        moves.append((uuid_of(tensor), uuid))
        return _mark(clone(tensor), uuid)

    def copy_into(target, source):
        if uuid_of(target) != uuid_of(source):
            standin.unsafe_in_captures("copying between devices")
        return copy_(target, source)

    def make_empty(*arguments, pin_memory=False, device=None, **options):
        calls["pin"] += pin_memory
        if pin_memory:
            standin.unsafe_in_captures("pinning memory")
        if uuid := device is not None and standin.use(torch.device(device)):
            return _mark(empty(*arguments, **options), uuid)
        return empty(*arguments, device=device, **options)

    def stack_on_one_device(tensors):
        uuid, *others = set(map(uuid_of, tensors))
        if others:
            raise RuntimeError("stand-in: Expected all tensors to be on the same device")
        return _mark(stack(tensors), uuid)

    for name in ("clone", "contiguous", "resolve_conj", "resolve_neg"):
        setattr(torch.Tensor, name, _keep_mark(getattr(torch.Tensor, name)))
    torch.Tensor.to, torch.Tensor.copy_ = move, copy_into
    torch.empty, torch.stack = make_empty, stack_on_one_device


def _replace_cuda(standin):
    defaults = [_Stream(standin, index) for index in range(len(standin.uuids))]

    def properties(index):
        return types.SimpleNamespace(uuid=standin.uuid_at(index), name="stand-in")

    def set_device(index):
        standin.use(torch.device("cuda", index))
        _thread.device = index

    def current_stream(device=None):
        return _thread.streams.get(_thread.device, defaults[_thread.device])

    def set_stream(stream):
        if stream.index != _thread.device:
            set_device(stream.index)
        _thread.streams[stream.index] = stream

    @contextlib.contextmanager
    def on_stream(stream):
        before = current_stream()
        set_stream(stream)
        try:
            yield
        finally:
            set_stream(before)

    cuda = torch.cuda
    cuda.is_available = lambda: bool(standin.uuids)
    cuda.is_initialized = lambda: standin.started_in == os.getpid()
    cuda.device_count = lambda: len(standin.uuids)
    cuda.get_device_properties = properties
    cuda.current_device, cuda.set_device = lambda: _thread.device, set_device
    cuda.current_stream, cuda.set_stream, cuda.stream = current_stream, set_stream, on_stream
    cuda.Stream = lambda device=None: _Stream(standin, _thread.device)
    cuda.CUDAGraph = lambda: _Graph(standin)
    cuda.synchronize = lambda device=None: None


def _exchange_capture_mode(mode):
    before, _thread.capture_mode = _thread.capture_mode, mode
    return before


def install(directory, uuids, refuses=()):
    """For good, so only in a process that a test has started."""
    standin = StandIn(directory, uuids, refuses)
    for name in REPLACED:
        setattr(driver, name, getattr(standin, name))
    driver._call = lambda name, *arguments: None
    gpu.uuid_of, gpu.device_of = uuid_of, standin.device_of
    gpu._exchange_capture_mode = _exchange_capture_mode
    _replace_tensors(standin)
    _replace_cuda(standin)
