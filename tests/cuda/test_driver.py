"""The driver module against the installed cuda-bindings, as far as that goes without a driver.

The bindings convert their arguments before they look for the driver. So a call that fails only
for want of a driver has the right name, and the right number and types of arguments.
"""

import configparser
import contextlib
import ctypes
import gc
import sys
import types
import weakref

import numpy as np
import pytest
import torch
from cuda.bindings import driver as bindings

from rl_transport._payload.cuda import driver
from rl_transport._values.codec import gpu
from tests.commands import ROOT
from tests.cuda import standin

HANDLE = bytes([0, 255, *range(61), 0])
ADDRESS = 0x7F00_0000_0000
DEVICE = torch.device("cuda", 1)
ENTER = ["cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxPushCurrent"]


def has_driver():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


pytestmark = pytest.mark.skipif(has_driver(), reason="a real driver would get made-up addresses")


class Rehearsal:
    """Has the real bindings check each call, and then answers with their own types."""

    def __init__(self):
        self.calls, self.failing = [], None
        handle = bindings.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), HANDLE, len(HANDLE))
        self._results = {
            "cuDeviceGet": bindings.CUdevice(1),
            "cuDevicePrimaryCtxRetain": bindings.CUcontext(77),
            "cuCtxPopCurrent": bindings.CUcontext(77),
            "cuMemAlloc": bindings.CUdeviceptr(ADDRESS),
            "cuIpcGetMemHandle": handle,
            "cuIpcOpenMemHandle": bindings.CUdeviceptr(ADDRESS),
        }

    def __getattr__(self, name):
        real = getattr(bindings, name)

        def call(*arguments):
            with pytest.raises(RuntimeError, match=r"(?i)driver|libcuda|not found"):
                real(*arguments)
            self.calls.append((name, arguments))
            if name == self.failing:
                return bindings.CUresult.CUDA_ERROR_INVALID_VALUE, None
            results = [self._results[name]] if name in self._results else []
            return bindings.CUresult.CUDA_SUCCESS, *results

        return call if name.startswith("cu") else real

    @property
    def names(self):
        return [name for name, _ in self.calls]


@pytest.fixture(autouse=True)
def forget_contexts():
    yield
    driver._primary_context.cache_clear()


@pytest.fixture
def api(monkeypatch):
    rehearsal = Rehearsal()
    monkeypatch.setattr(driver, "_api", lambda: rehearsal)
    return rehearsal


def test_the_bindings_do_check_arguments_without_a_driver(api):
    for arguments in [(HANDLE, 1), (bindings.CUipcMemHandle(),)]:
        with pytest.raises(TypeError):
            api.cuIpcOpenMemHandle(*arguments)


def test_a_handle_s_bytes_make_the_round_trip(api):
    assert driver.allocate(DEVICE, 2**33) == (ADDRESS, HANDLE)
    assert api.names == [*ENTER, "cuMemAlloc", "cuIpcGetMemHandle", "cuCtxPopCurrent"]
    assert dict(api.calls)["cuDeviceGet"] == (1,)
    assert driver.open_handle(DEVICE, HANDLE) == ADDRESS
    handle, flags = dict(api.calls)["cuIpcOpenMemHandle"]
    assert (ctypes.string_at(handle.getPtr(), 64), flags) == (HANDLE, 1)


@pytest.mark.parametrize(
    ("function", "arguments", "name"),
    [
        (driver.free, (ADDRESS,), "cuMemFree"),
        (driver.close_handle, (ADDRESS,), "cuIpcCloseMemHandle"),
        (driver.synchronize, (), "cuCtxSynchronize"),
    ],
)
def test_a_call_runs_in_the_primary_context(api, function, arguments, name):
    function(DEVICE, *arguments)
    assert api.names == [*ENTER, name, "cuCtxPopCurrent"]
    assert api.calls[-2] == (name, arguments)


def test_a_refused_export_names_the_cause_and_frees_the_memory(api):
    api.failing = "cuIpcGetMemHandle"
    with pytest.raises(OSError, match="cuIpcGetMemHandle failed with CUDA_ERROR_INVALID_VALUE"):
        driver.allocate(DEVICE, 2**21)
    assert api.names[-2:] == ["cuMemFree", "cuCtxPopCurrent"]


@pytest.mark.parametrize(("current", "used"), [(0, int(bindings.CU_STREAM_LEGACY)), (2**46, 2**46)])
def test_copies_are_queued_on_torch_s_stream_and_awaited(api, monkeypatch, current, used):
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda size, dtype, device: empty(size, dtype=dtype))
    stream = types.SimpleNamespace(cuda_stream=current)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    first, second = driver.copy_out(DEVICE, [(ADDRESS, 5), (ADDRESS + 64, 9)])
    assert api.calls[len(ENTER) : -1] == [
        ("cuMemcpyAsync", (first.data_ptr(), ADDRESS, 5, used)),
        ("cuMemcpyAsync", (second.data_ptr(), ADDRESS + 64, 9, used)),
        ("cuStreamSynchronize", (used,)),
    ]


def test_a_view_describes_its_memory_and_keeps_its_owner(api, monkeypatch):
    def as_tensor(span, device):  # NumPy's interface has the same fields
        span.__array_interface__ = span.__cuda_array_interface__
        return torch.from_numpy(np.asarray(span))

    memory, owner = np.arange(9, dtype=np.uint8), set()
    alive = weakref.ref(owner)
    monkeypatch.setattr(torch, "as_tensor", as_tensor)
    view = driver.view(DEVICE, memory.ctypes.data + 2, 3, owner)
    del owner
    gc.collect()
    assert view.tolist() == [2, 3, 4] and alive() is not None

    monkeypatch.setattr(torch, "as_tensor", lambda span, device: as_tensor(span, device).clone())
    with pytest.raises(OSError, match="does not take the shared memory to be on cuda:1"):
        driver.view(DEVICE, memory.ctypes.data, 3)


def test_without_a_driver_the_error_says_so():
    with pytest.raises(OSError, match=r"cuInit failed: .*NVIDIA"):
        driver.allocate(DEVICE, 2**21)


def test_without_the_bindings_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(driver, "_api", driver._api.__wrapped__)
    with pytest.raises(OSError, match=r"the extra \[cuda\]"):
        driver.open_handle(DEVICE, HANDLE)


class CaptureModes:
    """Stands in for libcuda, and keeps one thread's capture mode."""

    mode = int(bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)

    def cuThreadExchangeStreamCaptureMode(self, pointer):
        self.mode, pointer[0] = pointer[0], self.mode
        return 0


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (driver.allocate, (2**21,)),
        (driver.free, (ADDRESS,)),
        (driver.open_handle, (HANDLE,)),
        (driver.close_handle, (ADDRESS,)),
        (driver.copy_out, ([],)),
    ],
)
def test_calls_are_made_in_the_relaxed_capture_mode(api, monkeypatch, function, arguments, fails):
    library, call, modes = CaptureModes(), driver._call, set()
    monkeypatch.setattr(gpu, "_driver_library", lambda: library)
    monkeypatch.setattr(driver, "_call", lambda *given: modes.add(library.mode) or call(*given))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    stream = types.SimpleNamespace(cuda_stream=0)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    api.failing = "cuCtxPushCurrent" if fails else None
    with pytest.raises(OSError) if fails else contextlib.nullcontext():
        function(DEVICE, *arguments)
    assert modes == {int(bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)}
    assert library.mode == CaptureModes.mode


def test_the_extra_excludes_the_bindings_that_hold_the_gil():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert "cuda-bindings>=12.9.1" in setup["options.extras_require"]["cuda"].split()


@pytest.mark.parametrize(("version", "warnings"), [("12.9.0", 1), ("12.9.1", 0)])
def test_bindings_that_hold_the_gil_are_named(monkeypatch, caplog, version, warnings):
    monkeypatch.setattr(sys.modules["cuda.bindings"], "__version__", version)
    assert driver._api.__wrapped__() is bindings
    assert caplog.text.count("holds the GIL") == warnings


def test_the_stand_in_replaces_the_whole_module():
    functions = {
        name
        for name, value in vars(driver).items()
        if type(value) is types.FunctionType and value.__module__ == driver.__name__
    }
    assert {name for name in functions if not name.startswith("_")} == set(standin.REPLACED)
