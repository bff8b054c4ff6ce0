import os
import tempfile
from pathlib import Path

import pytest

from tests.cuda.processes import Process, start_nursery
from tests.support import cut_off


def pytest_generate_tests(metafunc):
    """Tests that ask for `anywhere` run on real GPUs too."""
    if "anywhere" in metafunc.fixturenames:
        real = pytest.param("gpu", marks=pytest.mark.gpu)
        metafunc.parametrize("anywhere", ["stand-in", real], indirect=True)


@pytest.fixture(scope="session")
def nursery():
    child = start_nursery()
    yield child
    child.kill()


@pytest.fixture(scope="session")
def real_gpus(nursery, shared_redis):
    process = Process(nursery, {}, (shared_redis.url, "census", {}, None))
    try:
        uuids = process.gpus()
        process.close()
    finally:
        process.kill()
    return uuids


class Machine:
    """Starts processes that see some of its GPUs, given by their place in `uuids`."""

    def __init__(self, nursery, url, name, shm, real_uuids=None):
        self.is_real = real_uuids is not None
        self.uuids = real_uuids if self.is_real else ["first", "second", "third"]
        self.memory = tempfile.mkdtemp(prefix="stand-in-", dir=shm)
        self._nursery, self._address, self._shm = nursery, (url, name), shm
        self._processes = []

    def start(self, gpus=(0,), *, refuses=(), remote=False, nursery=None, **options):
        if max(gpus, default=0) >= len(self.uuids):
            pytest.skip(f"needs {max(gpus) + 1} GPUs")
        uuids = [self.uuids[index] for index in gpus]
        directory = tempfile.mkdtemp(dir=self._shm) if remote else os.fspath(self._shm)
        environment = {"RL_TRANSPORT_SHM_DIR": directory}
        if self.is_real and len(self.uuids) > 1:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(f"GPU-{uuid}" for uuid in uuids)
        elif not uuids:
            environment["CUDA_VISIBLE_DEVICES"] = ""
        standin = None if self.is_real else (self.memory, uuids, refuses)
        nursery = nursery or self._nursery
        process = Process(nursery, environment, (*self._address, options, standin))
        self._processes.append(process)
        return process

    def reader(self, kind="episodes", *, on_cpu=False, **options):
        """Unless it is `on_cpu`, it has started CUDA, provided that it can."""
        process = self.start(**options)
        if not on_cpu and options.get("gpus") != () and "start" not in options.get("refuses", ()):
            process.start_cuda()
        process.open_reader(kind)
        return process

    def writer(self, kind="episodes", via="auto", **options):
        process = self.start(**options)
        process.open_writer(kind, via)
        return process

    def cut_off(self, process):
        cut_off(self._address[0], process.pid)

    def finish(self):
        for process in self._processes:
            process.kill()
        faults = Path(self.memory, "faults")
        assert not faults.exists(), faults.read_text()


@pytest.fixture
def machine(nursery, server, run_name, shm):
    """A machine with three stand-in GPUs."""
    machine = Machine(nursery, server.url, run_name, shm)
    yield machine
    machine.finish()


@pytest.fixture
def anywhere(request, nursery, server, run_name, shm):
    uuids = request.getfixturevalue("real_gpus") if request.param == "gpu" else None
    if uuids == []:
        pytest.skip("needs an NVIDIA GPU")
    machine = Machine(nursery, server.url, run_name, shm, uuids)
    yield machine
    machine.finish()


@pytest.fixture
def real_machine(nursery, server, run_name, shm, real_gpus):
    """For what the stand-in cannot show at all."""
    if not real_gpus:
        pytest.skip("needs an NVIDIA GPU")
    machine = Machine(nursery, server.url, run_name, shm, real_gpus)
    yield machine
    machine.finish()
