"""A host-memory stand-in for GPUs. It shows nothing about a real driver, or about speed.

`install` replaces the functions of the driver module, and the parts of torch that the codec's gpu
module calls. A stand-in GPU tensor is a CPU tensor whose storage is marked with a UUID. Exported
memory is a shared file. What CUDA leaves undefined is written to the file `faults`.
"""

import collections
import contextlib
import mmap
import os
import secrets
import types
import weakref
from pathlib import Path

import numpy as np
import torch

from rl_transport._codec import gpu
from rl_transport._payload.cuda import driver

REPLACED = ("allocate", "free", "open_handle", "close_handle", "synchronize", "copy_out", "view")

calls = collections.Counter()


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
    """`refuses` may hold "handles", "peers" and "memory"."""

    def __init__(self, directory, uuids, refuses):
        self.directory, self.uuids, self.refuses = Path(directory), uuids, refuses
        self.regions = {}
        self.started_in = None

    def _fault(self, text):
        with (self.directory / "faults").open("a") as file:
            print(text, file=file)

    def uuid_at(self, index):
        self.started_in = self.started_in or os.getpid()
        if self.started_in != os.getpid():
            raise RuntimeError("stand-in: CUDA cannot be used in a forked child")
        if (index or 0) >= len(self.uuids):
            raise RuntimeError("stand-in: there is no such GPU")
        return self.uuids[index or 0]

    def _enter(self, name, device):
        calls[name] += 1
        if self.started_in not in (None, os.getpid()):
            self._fault(f"{name} in a forked child")
        return self.uuid_at(device.index)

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


def _replace_torch(standin):
    clone, empty, to = torch.Tensor.clone, torch.empty, torch.Tensor.to

    def move(tensor, target):
        if isinstance(target, torch.dtype):
            return _mark(to(tensor, target), uuid_of(tensor))
        device = torch.device(target)
        uuid = standin.uuid_at(device.index) if device.type == "cuda" else None
        return tensor if uuid == uuid_of(tensor) else _mark(clone(tensor), uuid)

    def unpinned(*arguments, pin_memory=False, **options):
        calls["pin"] += pin_memory
        return empty(*arguments, **options)

    def properties(index):
        return types.SimpleNamespace(uuid=standin.uuid_at(index), name="stand-in")

    for name in ("clone", "contiguous", "resolve_conj", "resolve_neg"):
        setattr(torch.Tensor, name, _keep_mark(getattr(torch.Tensor, name)))
    torch.Tensor.to, torch.empty = move, unpinned
    stream = types.SimpleNamespace(synchronize=lambda: None, query=lambda: False)
    torch.cuda.is_available = lambda: bool(standin.uuids)
    torch.cuda.device_count = lambda: len(standin.uuids)
    torch.cuda.get_device_properties = properties
    torch.cuda.current_stream = torch.cuda.Stream = lambda device=None: stream
    torch.cuda.stream = contextlib.nullcontext
    torch.cuda.synchronize = lambda device=None: None


def install(directory, uuids, refuses=()):
    """For good, so only in a process that a test has started."""
    standin = StandIn(directory, uuids, refuses)
    for name in REPLACED:
        setattr(driver, name, getattr(standin, name))
    gpu.uuid_of = uuid_of
    _replace_torch(standin)
