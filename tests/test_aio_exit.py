"""A process ends cleanly although a thread of the awaited calls is still at work."""

import subprocess
import sys

PROGRAM = """
import sys, threading, time, types
from rl_transport._awaiting.threads import Runnable, ThreadPool

class Nap(Runnable):
    def __init__(self, seconds):
        super().__init__()
        self.seconds, self.begun = seconds, threading.Event()

    def run(self):
        self.begun.set()
        time.sleep(self.seconds)

class SlowToFree:
    def __del__(self, sleep=time.sleep):
        sleep(1)

pool = ThreadPool(1)
for seconds in (0, 0, 0.5):
    pool.submit(nap := Nap(seconds))
    nap.begun.wait()
# This stretches the interpreter's shutdown, so that the last nap would end in the middle of it.
sys.modules["slow"] = types.ModuleType("slow")
sys.modules["slow"].value = SlowToFree()
"""


def test_a_call_that_ends_during_shutdown_crashes_nothing():
    ended = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, b"")
