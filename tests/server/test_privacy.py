"""What the library makes for its servers and children is closed to the machine's other users."""

import os
import signal
import stat
import sys
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest

import rl_transport as rt
from tests.commands import launch
from tests.support import free_port

__all__ = ["launch"]

COMMAND = (sys.executable, "-m", "rl_transport")
SECRET = "not-for-others"


@pytest.fixture(autouse=True)
def generous_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def open_to_others(directory):
    return [path.name for path in directory.rglob("*") if mode(path) & 0o077]


def store(url):
    with rt.connect(url) as run:
        rt.Queue(run, "queue").put(SECRET)


def holds_the_item(directory):
    return any(SECRET.encode() in path.read_bytes() for path in directory.rglob("*.aof"))


@pytest.mark.parametrize("is_real", [True, False], ids=["redis", "fakeredis"])
def test_a_local_server_listens_in_a_closed_directory(monkeypatch, is_real):
    if not is_real:
        monkeypatch.setenv("PATH", "")
    with rt.local_server() as server:
        store(server.url)
        address = urlsplit(server.url)
        assert (server.is_real, address.scheme) == (is_real, "unix")
        assert mode(home := Path(address.path).parent) == 0o700
    assert not home.exists()


def test_a_new_directory_and_the_data_in_it_are_closed(tmp_path):
    with rt.local_server(tmp_path / "data") as server:
        store(server.url)
    assert holds_the_item(tmp_path) and open_to_others(tmp_path) == []


def test_open_data_is_closed_and_the_user_s_own_files_are_left_alone(tmp_path):
    with rt.local_server(tmp_path) as server:
        store(server.url)
    (tmp_path / "notes").touch()
    for path in [tmp_path, *tmp_path.rglob("*")]:
        path.chmod(0o755)
    with rt.local_server(tmp_path) as server, rt.connect(server.url) as run:
        assert rt.Queue(run, "queue").get(timeout=20).values == [SECRET]
    modes = {path.name: mode(path) for path in tmp_path.iterdir()}
    assert modes == {"notes": 0o755, "appendonlydir": 0o700, "server.lock": 0o700}
    assert mode(tmp_path) == 0o755


def test_files_in_shared_memory_are_closed(join, shm):
    run = join()
    reader, writer = rt.Weights(run), rt.Weights(run, via="redis", delta=True)
    writer.publish({"w": np.ones(2**16)})
    reader.latest()
    rt.Queue(run, "queue", via="shm").put(bytes(2**16))
    names = " ".join(path.name for path in shm.iterdir())
    assert "-token" in names and "-host-" in names and open_to_others(shm) == []


def command_lines(command):
    return [Path(f"/proc/{pid}/cmdline").read_text() for pid in command.family()]


def test_serve_shows_neither_its_password_nor_its_data(launch, tmp_path):
    url, directory = f"redis://:{SECRET}@127.0.0.1:{free_port()}", tmp_path / "data"
    serving = launch(*COMMAND, "serve", "--url", url, "--directory", directory)
    serving.until("Serving")
    store(url)
    assert "serve\0--url\0redis://***" in Path(f"/proc/{serving.process.pid}/cmdline").read_text()
    assert SECRET not in "".join(command_lines(serving))
    serving.process.send_signal(signal.SIGINT)
    serving.ends(130)
    assert holds_the_item(directory) and open_to_others(directory) == []
    assert mode(directory) == 0o700


@pytest.mark.parametrize(
    "url", ["redis://:{0}@127.0.0.1:{1}", "redis://127.0.0.1:{1}?password={0}"]
)
def test_launch_hides_the_password_and_its_children_still_get_it(launch, start_redis, url):
    url = url.format(SECRET, start_redis(password=SECRET).port)
    worker = ["sh", "-c", 'echo "has $RL_TRANSPORT_URL"; exec sleep 100']
    job = launch(*COMMAND, "launch", f"--url={url}", "--run", "seen", "--", *worker)
    job.until(f"has {url}")
    lines = command_lines(job)
    assert len(lines) == 3 and SECRET not in "".join(lines)
    assert any("--run\0seen" in line for line in lines)
