"""Servers that a pool starts and stops itself, in threads or in local processes."""

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Collection
from typing import Any

from rl_transport._envs.server import serve_env
from rl_transport._errors import LeaseLost
from rl_transport._run.run import Run
from rl_transport._run.waiting import Cancellation, Cancelled, cancellation

_STOPPING_SECONDS = 5.0


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _serve_in_process(serve: Callable[[], None]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the pool, which stops us
    signal.signal(signal.SIGTERM, _leave)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with contextlib.suppress(LeaseLost):
        serve()


def _leave(*details: Any) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise SystemExit


class _InProcess:
    def __init__(self, serve: Callable[[], None]) -> None:
        self.worker = multiprocessing.Process(target=_serve_in_process, args=(serve,), daemon=True)
        self.worker.start()

    def stop(self) -> None:
        self.worker.terminate()

    def force(self) -> None:
        self.worker.kill()
        self.worker.join()

    def ending(self) -> str:
        return f"its process has ended with exit code {self.worker.exitcode}"


class _InThread:
    def __init__(self, serve: Callable[[], None]) -> None:
        self._cancel = Cancellation()
        self._error: BaseException | None = None
        self.worker = threading.Thread(target=self._run, args=(serve,), daemon=True)
        self.worker.start()

    def _run(self, serve: Callable[[], None]) -> None:
        cancellation.set(self._cancel)
        try:
            serve()
        except (Exception, Cancelled) as error:  # the pool reports it
            self._error = error

    def stop(self) -> None:
        self._cancel.request()

    def force(self) -> None:
        """A thread cannot be ended from outside."""

    def ending(self) -> str:
        return f"its thread has ended with {self._error!r}"


class Crew:
    def __init__(
        self,
        run: Run,
        make_env: Callable[..., Any],
        shares: list[range],
        threads: bool,
        **options: Any,
    ) -> None:
        self._serve = functools.partial(serve_env, run, make_env, **options)
        self._kind = _InThread if threads else _InProcess
        self._hands: dict[range, _InThread | _InProcess | None] = dict.fromkeys(shares)

    def start(self, ids: Collection[int]) -> list[int]:
        """Start the servers that some of these ids lack. Returns all the ids that those serve."""
        started: list[int] = []
        for share, hand in self._hands.items():
            if hand is None and any(number in share for number in ids):
                self._hands[share] = self._kind(functools.partial(self._serve, share))
                started += share
        return started

    def ended(self) -> dict[int, str]:
        """How the servers have ended that did so since the last call."""
        endings = {}
        for share, hand in self._hands.items():
            if hand is not None and not hand.worker.is_alive():
                self._hands[share] = None
                endings.update(dict.fromkeys(share, hand.ending()))
        return endings

    def stop(self) -> None:
        hands = list(filter(None, self._hands.values()))
        self._hands = {}
        for hand in hands:
            hand.stop()
        limit = time.monotonic() + _STOPPING_SECONDS
        for hand in hands:
            hand.worker.join(max(0.0, limit - time.monotonic()))
            hand.force()
