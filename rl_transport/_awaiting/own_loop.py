"""Running a coroutine for code that has no event loop, or that is blocking the one it has."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from rl_transport._base.interrupts import ignoring

T = TypeVar("T")


class TaskOnThread(Generic[T]):
    """A task with a loop and a thread of its own. `then` gets it there, once it has ended."""

    def __init__(
        self,
        name: str,
        coroutine: Coroutine[Any, Any, T],
        then: Callable[["asyncio.Task[T]"], object] = lambda _: None,
    ) -> None:
        self._loop = asyncio.new_event_loop()
        self.task = self._loop.create_task(coroutine)
        self._ended = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(then,), name=f"rl_transport-{name}", daemon=True
        )
        self._thread.start()

    def _run(self, then: Callable[["asyncio.Task[T]"], object]) -> None:
        with contextlib.closing(self._loop) as loop:
            with contextlib.suppress(BaseException):  # the task keeps its error
                loop.run_until_complete(self.task)
            for left_over in asyncio.all_tasks(loop):
                left_over.cancel()
                with contextlib.suppress(BaseException):
                    loop.run_until_complete(left_over)
            loop.run_until_complete(loop.shutdown_asyncgens())
        self._ended.set()
        then(self.task)

    def cancel(self) -> None:
        with ignoring(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.task.cancel)

    def wait(self, timeout: float | None) -> bool:
        """Returns whether there is an outcome. If there is none in time, the task is cancelled."""
        if not self._ended.wait(timeout):
            self.cancel()
            # The garbage collector may get here on the thread itself, or in a forked child.
            if self._thread is not threading.current_thread():
                self._thread.join()
        return self.task.done() and not self.task.cancelled()
