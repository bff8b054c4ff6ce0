import os
import signal
import socket
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import rl_transport as rt
from tests.payload.tools import episode, files, numbers_in
from tests.support import eventually, server_program


@pytest.fixture(autouse=True)
def programs(monkeypatch, tmp_path):
    """A PATH that holds the real server and nothing else."""
    directory = tmp_path / "bin"
    directory.mkdir()
    (directory / "redis-server").symlink_to(Path(server_program()).absolute())
    monkeypatch.setenv("PATH", str(directory))
    return directory


def listens(url):
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(urlsplit(url).path) == 0


def store(url, via):
    with rt.connect(url) as run:
        rt.RolloutPublisher(run, 0, 1, via=via).store(episode(7, 3_000_000))


def fetch(url):
    with rt.connect(url) as run:
        return numbers_in(rt.TrainerFetcher(run).fetch([0], timeout=20))


def test_a_real_server_is_private_and_leaves_nothing(shm, caplog):
    with rt.local_server() as server:
        assert server.is_real and not caplog.records
        home = Path(urlsplit(server.url).path).parent
        assert home.stat().st_mode & 0o077 == 0
        store(server.url, "shm")
        assert fetch(server.url) == [7]
    server.close()
    assert not listens(server.url) and not home.exists() and files(shm) == []


@pytest.mark.parametrize("via", ["redis", "shm"])
def test_a_directory_keeps_the_data_and_serves_one_server_at_a_time(tmp_path, via):
    directory = tmp_path / "not yet" / "made"
    with rt.local_server(directory) as server:
        store(server.url, via)
        with pytest.raises(rt.Unavailable, match="another local server"):
            rt.local_server(directory)
    with rt.local_server(str(directory)) as server:
        assert fetch(server.url) == [7]


@pytest.mark.parametrize("found", ["nothing", "an old server"])
def test_fakeredis_stands_in_and_says_so_in_one_line(programs, caplog, found):
    program = programs / "redis-server"
    program.unlink()
    if found == "an old server":
        program.write_text("#!/bin/sh\necho 'Redis server v=6.2.14'\n")
        program.chmod(0o755)
    with rt.local_server() as server:
        assert not server.is_real
        store(server.url, "redis")
        assert fetch(server.url) == [7]
    (line,) = caplog.text.splitlines()
    assert "fakeredis" in line and "slow and keeps nothing" in line


def test_a_server_that_fails_to_start_is_quoted(programs):
    program = programs / "redis-server"
    program.unlink()
    program.write_text('#!/bin/sh\n[ "$1" = --version ] && echo v=7.2.0 || echo out of luck\n')
    program.chmod(0o755)
    with pytest.raises(rt.Unavailable, match="out of luck"):
        rt.local_server()


def own_a_server(pipe):
    server = rt.local_server()
    store(server.url, "shm")
    if os.fork() == 0:  # a child that outlives the owner must not keep the server alive
        pipe.poll(60)
        os._exit(0)
    pipe.send((server.url, server.is_real))
    time.sleep(600)


@pytest.mark.parametrize("is_real", [True, False])
def test_the_server_stops_with_a_killed_owner(spawn, programs, shm, is_real):
    owner = spawn(own_a_server, PATH=str(programs) if is_real else "")
    url, was_real = owner.receive()
    assert was_real == is_real and listens(url) and files(shm)
    owner.process.kill()
    eventually(lambda: not listens(url))
    assert files(shm) == []
    owner.send()


def save_when_terminated(pipe):
    os.setsid()
    signal.signal(signal.SIGTERM, lambda *_: pipe.send("terminated"))
    server = rt.local_server()
    with rt.connect(server.url, reconnect_timeout=0) as run:
        queue = rt.Queue(run, "queue")
        queue.put("before")
        pipe.send((server.url, server._keeper.pid))
        pipe.recv()
        # Redis acts on a signal only at its next tick, and this wait spans several.
        with pytest.raises(rt.Timeout):
            queue.get(2, timeout=0.5)
        queue.put("saved")
        pipe.send(queue.get(2, timeout=20).values)


@pytest.mark.parametrize("is_real", [True, False])
def test_the_server_outlasts_a_sigterm_to_the_whole_job_until_its_owner_ends(
    spawn, programs, is_real
):
    owner = spawn(save_when_terminated, PATH=str(programs) if is_real else "")
    url, keeper = owner.receive()
    for group in (keeper, owner.pid):  # A scheduler reaches the server's own process group too.
        os.killpg(group, signal.SIGTERM)
    assert owner.receive() == "terminated"
    owner.send()
    assert owner.receive() == ["before", "saved"]
    assert owner.join() == 0
    eventually(lambda: not listens(url))
