"""Real servers, real processes, and waiting for conditions."""

import collections
import contextlib
import gc
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time

import redis

# A fork server starts children quickly, and without the test process's threads.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["rl_transport", "pytest"])
_LOOKING_AT_FRAMES = threading.Lock()


def eventually(condition, timeout=20.0):
    """Wait until `condition()` is true, and return what it gave."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(0.01)
    return result


def frame_of(thread_id):
    """Where a thread is now, or None if it has ended."""
    # Before Python 3.12, a garbage collection inside _current_frames can deadlock the process.
    with _LOOKING_AT_FRAMES:
        gc.disable()
        try:
            return sys._current_frames().get(thread_id)
        finally:
            gc.enable()


def cut_off(url, pid):
    """Stop a process, and make it look like one on a host that cannot be reached.

    Otherwise its kernel lock and its open connections would show that it is only paused.
    """
    os.kill(pid, signal.SIGSTOP)
    with redis.Redis.from_url(url, protocol=2) as client:
        keys = list(client.scan_iter("rlt:*:member:" + "?" * 20, count=10_000))
        asking = client.pipeline(transaction=False)  # a long run lists hundreds of ended members
        for key in keys:
            asking.hget(key, "pid")
        for key, its_pid in zip(keys, asking.execute(), strict=True):
            if its_pid == b"%d" % pid:
                prefix, _, member = key.rpartition(b"member:")
                client.hdel(key, "listens")
                client.srem(b"%bwatch:%b:members" % (prefix, member[:8]), member)


_given_ports = collections.deque(maxlen=100)


def free_port():
    """The kernel may offer a port twice, until its first taker has begun to listen."""
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            if (port := probe.getsockname()[1]) not in _given_ports:
                _given_ports.append(port)
                return port


def server_program():
    program = (
        os.environ.get("RL_TRANSPORT_TEST_SERVER")
        or shutil.which("redis-server")
        or shutil.which("valkey-server")
    )
    assert program, "the tests need redis-server or valkey-server on PATH; scripts/test gets one"
    return program


class RedisProcess:
    """A server on loopback that a test may kill and start again."""

    is_real = True

    def __init__(self, directory, *options, password=None):
        self.directory = directory
        self.port = free_port()
        self.options = [*map(str, options), *(["--requirepass", password] if password else [])]
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, password=password, protocol=2)
        self.start()

    def start(self):
        address = ["--bind", "127.0.0.1", "--port", str(self.port)]
        self.process = subprocess.Popen(
            [server_program(), *address, "--save", "", "--logfile", "log", *self.options],
            cwd=self.directory,
        )
        eventually(self._answers)

    def _answers(self):
        assert self.process.poll() is None, (self.directory / "log").read_text()
        try:
            socket.create_connection(("127.0.0.1", self.port), 1).close()
            return self.client.ping()
        except (OSError, redis.RedisError):
            return False

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.client.close()


def _child_main(environment, function, pipe, arguments):
    os.environ.update(environment)
    function(pipe, *arguments)


class Child:
    """A process that runs `function(pipe, *arguments)`, and the other end of its pipe."""

    def __init__(self, function, arguments, environment):
        self.pipe, theirs = PROCESSES.Pipe()
        self.process = PROCESSES.Process(
            target=_child_main, args=(environment, function, theirs, arguments)
        )
        self.process.start()
        theirs.close()
        self.pid = self.process.pid

    def send(self, message=None):
        self.pipe.send(message)

    def receive(self, timeout=60.0):
        assert self.pipe.poll(timeout), "the child has sent nothing"
        return self.pipe.recv()

    def pause(self):
        os.kill(self.pid, signal.SIGSTOP)

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.join()

    def join(self, timeout=60.0):
        self.process.join(timeout)
        assert self.process.exitcode is not None, "the child is still running"
        return self.process.exitcode


@contextlib.contextmanager
def sender_held_up(handle):
    """Until the block ends, only a flush sends its unconfirmed writes, so those share bundles."""
    if numbering := getattr(handle, "_numbering", None):  # its first ring would end a bundle
        renumbered = numbering._client.signal("numbering")
        renumbered.subscribe()
        eventually(lambda: renumbered.rings)
    backlog = handle._writer.backlog
    backlog._linger_seconds = 1000
    try:
        yield
    finally:
        del backlog._linger_seconds
        backlog.hurry()
