"""Running command lines, and finding every process that they leave."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import pytest

from tests.support import eventually

ROOT = Path(__file__).parent.parent


class Command:
    """A command with its output in files. Its descendants inherit a mark in their environment."""

    def __init__(self, words, directory, environment):
        self._directory = Path(tempfile.mkdtemp(dir=directory))
        self._mark = uuid.uuid4().hex
        with (self._directory / "out").open("w") as out, (self._directory / "err").open("w") as err:
            self.process = subprocess.Popen(
                list(map(str, words)),
                cwd=self._directory,
                env={**os.environ, "TEST_COMMAND_MARK": self._mark, **environment},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
                # A shell's background job would pass on that it ignores Ctrl-C.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    @property
    def output(self):
        return (self._directory / "out").read_text()

    @property
    def errors(self):
        return (self._directory / "err").read_text()

    def until(self, text, timeout=90):
        """Wait until the command has printed `text`."""

        def has_printed():
            ended = self.process.poll() is not None
            found = text in self.output + self.errors
            assert found or not ended, self.errors
            return found

        eventually(has_printed, timeout)

    def ends(self, code=0):
        """Wait for this exit code and the end of every descendant. Returns the output."""
        assert self.process.wait(150) == code, self.output + self.errors
        eventually(lambda: not self.family())
        return self.output

    def family(self):
        """The ids of the command's process and its descendants, orphans included."""
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if f"TEST_COMMAND_MARK={self._mark}".encode() in path.read_bytes():
                    found.append(int(path.parent.name))
        return found

    def kill(self):
        self.process.kill()
        self.process.wait()
        with contextlib.suppress(AssertionError):
            eventually(lambda: not self.family(), 10)
        for pid in self.family():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


@pytest.fixture
def launch(tmp_path, shm):
    """Starts `launch(*words, **environment)`, with this interpreter's programs first on PATH."""
    commands = []
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    def start(*words, **environment):
        commands.append(Command(words, tmp_path, {"PATH": path, **environment}))
        return commands[-1]

    yield start
    for command in commands:
        command.kill()
