"""Servers that a pool starts and stops itself, in threads or in local processes."""

import contextlib
import functools
import multiprocessing
import os
import secrets
import signal
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from rl_transport._envs.server import serve, takes_id
from rl_transport._errors import LeaseLost
from rl_transport._run.run import Run
from rl_transport._run.waiting import Cancellation, Cancelled, cancellation

STOPPING_SECONDS = 5.0


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _serve_in_process(work: Callable[[], None]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the pool, which stops us
    signal.signal(signal.SIGTERM, _leave)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    multiprocessing.current_process().daemon = False  # a simulator may start processes
    np.random.seed()  # or all forked servers would draw the same numbers
    with contextlib.suppress(LeaseLost):
        work()


def _leave(*details: Any) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise SystemExit


class _InProcess:
    def __init__(self, work: Callable[[], None]) -> None:
        self.worker = multiprocessing.Process(target=_serve_in_process, args=(work,), daemon=True)
        self.worker.start()

    def stop(self) -> None:
        self.worker.terminate()

    def force(self) -> None:
        self.worker.kill()
        self.worker.join()

    def ending(self) -> str:
        return f"its process has ended with exit code {self.worker.exitcode}"


class _InThread:
    def __init__(self, work: Callable[[], None]) -> None:
        self._cancel = Cancellation()
        self._error: BaseException | None = None
        self.worker = threading.Thread(
            target=self._run, args=(work,), name="rl_transport-envs", daemon=True
        )
        self.worker.start()

    def _run(self, work: Callable[[], None]) -> None:
        cancellation.set(self._cancel)
        try:
            work()
        except (Exception, SystemExit, Cancelled) as error:  # the pool reports it
            self._error = error

    def stop(self) -> None:
        self._cancel.request()

    force = stop  # a thread cannot be ended from outside

    def ending(self) -> str:
        return f"its thread has ended with {self._error!r}"


class Crew:
    """Each server has a share of the ids."""

    def __init__(
        self,
        run: Run,
        make_env: Callable[..., Any],
        shares: list[range],
        threads: bool,
        **options: Any,
    ) -> None:
        takes_id(make_env)
        self._serve = functools.partial(serve, run, make_env, **options)
        self._kind = _InThread if threads else _InProcess
        self._shares = shares
        self._hands: dict[range, _InThread | _InProcess] = {}

    @property
    def is_stopped(self) -> bool:
        return not self._shares

    def shares_of(self, ids: Iterable[int]) -> list[range]:
        numbers = set(ids)
        return [share for share in self._shares if not numbers.isdisjoint(share)]

    def start(self, share: range) -> str:
        """Start the share's server, in place of any that hangs. Returns its tag."""
        self.discard(share)
        tag = secrets.token_hex(8)
        self._hands[share] = self._kind(functools.partial(self._serve, share, tag))
        return tag

    def ended(self) -> dict[range, str]:
        """How servers have ended that are not yet discarded."""
        hands = list(self._hands.items())
        return {share: hand.ending() for share, hand in hands if not hand.worker.is_alive()}

    def discard(self, share: range) -> None:
        if hand := self._hands.pop(share, None):
            hand.force()

    def stop(self, patience: float = STOPPING_SECONDS) -> None:
        hands = list(self._hands.values())
        self._hands, self._shares = {}, []
        for hand in hands:
            hand.stop()
        limit = time.monotonic() + patience
        for hand in hands:
            hand.worker.join(max(0.0, limit - time.monotonic()))
            hand.force()
