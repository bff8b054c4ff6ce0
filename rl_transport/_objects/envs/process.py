"""One of a pool's own processes: how it starts, what it must not inherit, and how it ends."""

import contextlib
import contextvars
import ctypes
import multiprocessing
import os
import pickle
import random
import resource
import secrets
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from rl_transport._base.errors import LeaseLost
from rl_transport._base.interrupts import undisturbed, unless_interrupt
from rl_transport._base.parent import wait_for_end_of

STOPPING_SECONDS = 5.0
"""How long a server that is stopping may take over each of its environments."""
_UNLIMITED_STACK_BYTES = 2**30


class ServerProcess:
    """The pool's side. `work` serves environments, and is given the keyword `shielded`."""

    def __init__(self, work: Callable[..., None], start_method: str | None, cores: int) -> None:
        context: Any = multiprocessing.get_context(start_method)
        torch = sys.modules.get("torch")
        has_gradients = torch is None or torch.is_grad_enabled()
        self._progress, theirs = context.Pipe(duplex=False)
        for end in (self._progress, theirs):
            os.set_blocking(end.fileno(), False)
        self._process = context.Process(
            target=_main, args=(work, cores, has_gradients, theirs), daemon=True
        )
        self._start_method = context.get_start_method()
        self._starting = threading.Lock()
        self._is_wanted = True

    def start(self) -> None:
        """Start the process from a new thread.

        OpenMP, which torch computes with, keeps a team of threads for each thread that has used
        it. A fork of such a thread has the record of the team but not its members, and waits for
        them for ever. A new thread has no team, so its fork can build one.
        """
        # That thread's stack becomes the process's, and a thread gets only 2 MiB of "unlimited".
        is_unlimited = resource.getrlimit(resource.RLIMIT_STACK)[0] == resource.RLIM_INFINITY
        variables = contextvars.copy_context()  # such as NumPy's error settings
        usual_size = threading.stack_size(_UNLIMITED_STACK_BYTES if is_unlimited else 0)
        try:
            undisturbed(lambda: variables.run(self._start_if_wanted), threading.TIMEOUT_MAX)
        except unless_interrupt(pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(
                f"with the start method {self._start_method!r}, make_env must be picklable, as a "
                f"function or class at the top of a module is: {error}"
            ) from error
        finally:
            threading.stack_size(usual_size)

    def _start_if_wanted(self) -> None:
        with self._starting:
            if self._is_wanted:
                self._process.start()

    def _has_started(self) -> bool:
        """An interrupted `start` leaves its thread running. This waits for it, or forestalls it."""
        with self._starting:
            self._is_wanted = False
            return self._process.pid is not None

    def is_alive(self) -> bool:
        return self._has_started() and self._process.is_alive()

    def has_progressed(self) -> bool:
        """Whether it has made or closed an environment since this was last asked."""
        try:
            return bool(os.read(self._progress.fileno(), 2**20))
        except BlockingIOError:
            return False

    def stop(self) -> None:
        if self._has_started():
            self._process.terminate()

    def join(self, timeout: float) -> None:
        if self._has_started():
            self._process.join(timeout)

    def force(self) -> None:
        if self._has_started():
            self._process.kill()
            self._process.join()

    def ending(self) -> str:
        return f"its process has ended with exit code {self._process.exitcode}"


def _main(work: Callable[..., None], cores: int, has_gradients: bool, progress: Connection) -> None:
    stopping = _Stopping(progress)
    signal.set_wakeup_fd(-1)  # or the trainer's event loop would take our signals for its own
    signal.signal(signal.SIGTERM, stopping.request)
    # A terminal sends these to the trainer too. It stops us, or its end does.
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_trainer, args=(stopping,), daemon=True).start()
    multiprocessing.current_process().daemon = False  # a simulator may start processes
    _reseed()
    _let_the_trainer_finish_sending()
    if torch := sys.modules.get("torch"):
        torch.set_grad_enabled(has_gradients)  # torch keeps this for each thread
        torch.set_num_threads(min(cores, torch.get_num_threads()))
    with contextlib.suppress(LeaseLost):
        work(shielded=stopping.postponed)


def _let_the_trainer_finish_sending() -> None:
    """A server that took the trainer's core as it woke would keep the others from their orders.

    A batch process has the same share of the processor, but displaces nobody when it wakes.
    """
    with contextlib.suppress(OSError):  # a sandbox may refuse
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _reseed() -> None:
    """Give each library's global generator a seed that no other process has.

    A fork copies the trainer's state, and the other start methods repeat any seeding at the top of
    its script. The generators of the C library and of OpenCV even start alike in every process.
    """
    random.seed()
    np.random.seed()
    libc = ctypes.CDLL(None)
    libc.srand(secrets.randbits(31))
    libc.srand48(ctypes.c_long(secrets.randbits(31)))
    if torch := sys.modules.get("torch"):
        torch.seed()
    if tensorflow := sys.modules.get("tensorflow"):
        tensorflow.random.set_seed(secrets.randbits(31))
    if cv2 := sys.modules.get("cv2"):
        cv2.setRNGSeed(secrets.randbits(31))


class _Stopping:
    """Turns the first SIGTERM into SystemExit, on whose way out the environments are closed."""

    def __init__(self, to_pool: Connection) -> None:
        self.progress = 0
        """Goes up whenever an environment has been made or closed. The pool gets a byte then."""
        self._to_pool = to_pool
        self._pid = os.getpid()
        self._is_requested = self._is_postponing = self._is_pending = False

    def request(self, *details: Any) -> None:
        # An environment's fork inherits this handler, and may run it before any `_after_fork`.
        if os.getpid() != self._pid:
            raise SystemExit
        if not self._is_requested:
            self._is_requested, self._is_pending = True, self._is_postponing
            if not self._is_pending:
                raise SystemExit

    @contextlib.contextmanager
    def postponed(self) -> Iterator[None]:
        """An environment that is half made or half closed would leave its simulator running."""
        self._is_postponing = True
        try:
            yield
        finally:
            self._is_postponing = False
            self.progress += 1
            with contextlib.suppress(BlockingIOError, BrokenPipeError):
                os.write(self._to_pool.fileno(), b".")
        if self._is_pending:
            self._is_pending = False
            raise SystemExit


def _end_with_trainer(stopping: _Stopping) -> None:
    """Ask the main thread to stop. If it is stuck, as in compiled code, exit without it."""
    trainer = multiprocessing.parent_process()
    assert trainer is not None and trainer.pid is not None
    wait_for_end_of(trainer.pid, trainer.sentinel)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    progress = None
    while progress != stopping.progress:
        progress = stopping.progress
        time.sleep(STOPPING_SECONDS)
    os._exit(1)
