import contextlib
import os
import shutil
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

import rl_transport as rt
from tests.support import Child, RedisProcess


def pytest_generate_tests(metafunc):
    if "server" in metafunc.fixturenames and metafunc.definition.get_closest_marker("core"):
        metafunc.parametrize("server", ["redis", "fakeredis"], indirect=True)


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    process = RedisProcess(tmp_path_factory.mktemp("redis"))
    yield process
    process.kill()


@pytest.fixture(scope="session")
def shared_fakeredis():
    with mock.patch.dict(os.environ, PATH=""):
        fake = rt.local_server()
    assert not fake.is_real
    with fake:
        yield fake


@pytest.fixture
def server(request):
    """A server that tests share. Tests marked `core` get fakeredis as well."""
    return request.getfixturevalue(f"shared_{getattr(request, 'param', 'redis')}")


@pytest.fixture
def start_redis(tmp_path_factory):
    """Starts servers for this test alone: start_redis("--maxmemory", "64mb")."""
    started = []

    def start(*options, **keywords):
        started.append(RedisProcess(tmp_path_factory.mktemp("redis"), *options, **keywords))
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.fixture(autouse=True)
def shm(monkeypatch):
    """This test's own directory in shared memory."""
    directory = Path(tempfile.mkdtemp(prefix="rlt-test-", dir="/dev/shm"))
    monkeypatch.setenv("RL_TRANSPORT_SHM_DIR", str(directory))
    monkeypatch.delenv("RL_TRANSPORT_URL", raising=False)
    monkeypatch.delenv("RL_TRANSPORT_RUN", raising=False)
    yield directory
    shutil.rmtree(directory, ignore_errors=True)


@pytest.fixture
def run_name():
    return f"test-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def join(server, run_name):
    """Connects one more member to this test's run."""
    runs = []

    def connect(url=None, run=run_name, **options):
        runs.append(rt.connect(url or server.url, run, **options))
        return runs[-1]

    yield connect
    for run in runs:
        with contextlib.suppress(rt.TransportError):
            run.close(timeout=1)


@pytest.fixture
def spawn(shm):
    """Starts `function(pipe, *arguments)` in a process. With `remote`, it shares no memory."""
    children = []

    def start(function, *arguments, remote=False, **environment):
        directory = tempfile.mkdtemp(prefix="remote-", dir=shm) if remote else str(shm)
        children.append(
            Child(function, arguments, {"RL_TRANSPORT_SHM_DIR": directory, **environment})
        )
        return children[-1]

    yield start
    for child in children:
        child.kill()


@pytest.fixture
def background():
    """Runs a call on a thread, and returns its future."""
    pool = ThreadPoolExecutor(max_workers=32)
    yield pool.submit
    pool.shutdown(wait=False, cancel_futures=True)
