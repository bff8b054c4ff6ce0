"""Whether two processes here can share GPU memory, found out by two that try.

They are processes of their own, so that the caller is left without a CUDA context.
"""

import ctypes
import importlib.util
import os
import subprocess
import sys
from types import SimpleNamespace

from rl_transport._payload.cuda import driver
from rl_transport._tools.observe.checks import Result, result

_CHECK = "CUDA IPC"
_FIRST_GPU = SimpleNamespace(index=0)


def check() -> Result:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return result(_CHECK, "ok", "not needed: this host has no NVIDIA driver")
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        finding = "cuda-bindings is not installed, so GPU tensors travel through host memory"
        return result(_CHECK, "warning", finding, "pip install 'rl_transport[cuda]'")
    refusal = _attempt("", 60)
    if not refusal:
        return result(_CHECK, "ok", "a second process has opened memory on GPU 0")
    if "CUDA_ERROR_NO_DEVICE" in refusal:
        return result(_CHECK, "ok", "not needed: no GPU is visible")
    fix = "check nvidia-smi; containers need the same GPU and shared IPC and PID namespaces"
    return result(_CHECK, "warning", f"{refusal}; GPU tensors travel through host memory", fix)


def _attempt(handle: str, timeout: float) -> str:
    """Run `take_part` in a new process. Returns why it failed, or ""."""
    program = f"import sys, {__name__} as cuda; sys.exit(cuda.take_part(sys.stdin.read()) or None)"
    try:
        ended = subprocess.run(
            [sys.executable, "-c", program],
            input=handle,  # every user could read a command line
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            capture_output=True,
            text=True,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        return f"the driver has not answered in {timeout} s"
    if not ended.returncode:
        return ""
    return ended.stderr.strip().rpartition("\n")[2] or f"the test ended with {ended.returncode}"


def take_part(handle: str) -> str:
    """Open the memory with this handle or, without one, make some for another process to open."""
    try:
        if handle:
            driver.close_handle(_FIRST_GPU, driver.open_handle(_FIRST_GPU, bytes.fromhex(handle)))
            return ""
        return _attempt(driver.allocate(_FIRST_GPU, 2**21)[1].hex(), 30)
    except OSError as error:
        return str(error)
