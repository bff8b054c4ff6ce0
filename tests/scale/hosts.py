"""Two hosts on one machine: each has its own /dev/shm and network, and a cable to the other."""

import multiprocessing
import os
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from tests.support import Child

ROOT = Path(__file__).parents[2]
ADDRESSES = ("192.0.2.1", "192.0.2.2")
_IS_ROOT = os.geteuid() == 0
_BOOT = "mount -t tmpfs tmpfs /dev/shm && ip link set lo up && echo up && exec cat"


class NoNamespaces(Exception):
    pass


class Guest(Child):
    """A process on a host, that runs `function(pipe, *arguments)`."""

    def __init__(self, host, function, arguments):
        self.pipe, theirs = multiprocessing.Pipe()
        with theirs:
            command = (sys.executable, "-m", __name__, theirs.fileno())
            self.process = host.start(*command, pass_fds=[theirs.fileno()])
        self.send((function, arguments))

    def kill(self):
        self.process.kill()
        self.process.wait()


class Host:
    def __init__(self, beside=None):
        # Without root, both hosts live in one user namespace, so that a cable can join them.
        user = [] if _IS_ROOT or beside else ["--map-root-user"]
        inside = beside.entry if beside else []
        self._processes = []
        self._keeper = subprocess.Popen(
            [*inside, "unshare", *user, "--mount", "--net", "sh", "-c", _BOOT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if (line := self._keeper.stdout.readline()) != "up\n":
            raise NoNamespaces(line + self._keeper.communicate()[0])
        self.pid = self._keeper.pid
        self.shm = Path(f"/proc/{self.pid}/root/dev/shm")
        user = [] if _IS_ROOT else ["--user", "--preserve-credentials"]
        self.entry = ["nsenter", f"--target={self.pid}", *user, "--mount", "--net", f"--wd={ROOT}"]

    def ip(self, words):
        done = subprocess.run([*self.entry, "ip", *words.split()], capture_output=True, text=True)
        if done.returncode:
            raise NoNamespaces(done.stderr)
        return done.stdout

    def connect_to(self, other):
        self.ip(f"link add cable type veth peer name cable netns {other.pid}")
        for host, address in zip((self, other), ADDRESSES, strict=True):
            host.ip(f"address add {address}/30 dev cable")
            host.ip("link set cable up")

    def start(self, *command, **options):
        environment = {**os.environ, "RL_TRANSPORT_SHM_DIR": "/dev/shm"}
        process = subprocess.Popen([*self.entry, *map(str, command)], env=environment, **options)
        self._processes.append(process)
        return process

    def spawn(self, function, *arguments):
        return Guest(self, function, arguments)

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()
        self._keeper.communicate()


if __name__ == "__main__":
    pipe = Connection(int(sys.argv[1]))
    function, arguments = pipe.recv()
    function(pipe, *arguments)
