"""Worker processes that end with the command that started them, however it ends."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

import click

from rl_transport._cli.common import plain_endings
from rl_transport._cli.demo import roles

_CLOSING_SECONDS = 10.0


class Crew:
    def __init__(self) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []

    @property
    def is_running(self) -> bool:
        return any(process.poll() is None for process in self.processes)

    def wait(self, timeout: float | None = None) -> None:
        start = time.monotonic()
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in self.processes:
                process.wait(timeout and max(0, start + timeout - time.monotonic()))

    def stop(self) -> None:
        for process in self.processes:
            assert process.stdin is not None
            process.stdin.close()
        self.wait(_CLOSING_SECONDS)
        for process in self.processes:
            process.kill()
            process.wait()


@contextlib.contextmanager
def started_crew(url: str, run_name: str, num_workers: int) -> Iterator[Crew]:
    program = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
    crew = Crew()
    try:
        for worker in range(num_workers):
            process = subprocess.Popen(
                [*program, run_name, str(worker), str(num_workers)],
                stdin=subprocess.PIPE,
                # A password in the arguments would show in the process list.
                env={**os.environ, "RL_TRANSPORT_URL": url, "OMP_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the parent, which then stops them
            )
            crew.processes.append(process)
        yield crew
        crew.wait(_CLOSING_SECONDS)  # the trainer has finished, so they are leaving by themselves
    finally:
        crew.stop()


def _end_with_parent() -> None:
    os.read(0, 1)  # returns when the parent closes the pipe or dies
    os.kill(os.getpid(), signal.SIGTERM)


def serve() -> None:
    """The main function of one of a crew's processes."""
    run_name, worker, num_workers = sys.argv[1:]
    try:
        with plain_endings():
            threading.Thread(target=_end_with_parent, daemon=True).start()
            with roles.join(os.environ["RL_TRANSPORT_URL"], run_name) as run:
                roles.work(run, int(worker), int(num_workers))
    except click.ClickException as error:
        sys.exit(f"Worker {worker}: {error.message}")
