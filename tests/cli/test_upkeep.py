"""doctor, delete and serve."""

import shlex
import signal
import subprocess
import sys

import pytest

import rl_transport as rt
from tests.cli.support import as_json, command
from tests.cluster import Cluster
from tests.support import eventually, free_port

SERVE = (sys.executable, "-m", "rl_transport", "serve")


def checks(url, code=0):
    return {each["check"]: each for each in as_json(url, "doctor", code=code)["checks"]}


def leave_a_file(url, name):
    with rt.connect(url, name) as run:
        rt.RolloutPublisher(run, 0, 1, via="shm").store(bytes(2**20))


def test_the_fixes_for_a_servers_settings_work(start_redis):
    server = start_redis("--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru")
    with rt.connect(server.url, "a") as run:
        rt.Queue(run, "jobs", max_bytes="100MB")
    found = checks(server.url, code=1)
    assert list(found) == [
        *("server", "round trip", "eviction", "persistence", "memory cap"),
        *("shared memory", "leftover files", "CUDA IPC"),
    ]
    settings = ("eviction", "persistence", "memory cap")
    assert [found[name]["level"] for name in settings] == ["problem", "warning", "warning"]
    assert "Fix: CONFIG SET maxmemory-policy noeviction" in command(server.url, "doctor", code=1)
    for name in settings:
        fix = found[name]["fix"]
        server.client.execute_command(*fix[fix.index("CONFIG") :].split(",")[0].split())
    found = checks(server.url)
    assert [found[name]["level"] for name in settings] == ["ok"] * 3
    server.client.config_set("maxmemory", 1)
    assert checks(server.url, code=1)["memory cap"]["level"] == "problem"


def test_the_files_of_a_live_run_on_another_server_are_no_leftovers(start_redis, join, shm):
    rt.RolloutPublisher(join(), 0, 1, via="shm").store(bytes(2**20))
    assert any(path.stat().st_size for path in shm.iterdir())
    assert checks(start_redis().url)["leftover files"]["level"] == "ok"


def test_fakeredis_is_not_taken_for_redis(shared_fakeredis):
    assert "if it is fakeredis" in checks(shared_fakeredis.url)["server"]["fix"]


def test_leftover_files_are_found_and_their_fixes_work(start_redis, shm):
    server = start_redis()
    leave_a_file(server.url, "forgotten")
    server.client.flushall()
    leave_a_file(server.url, "old run")
    found = as_json(server.url, "doctor")["checks"]
    stranger, deserted = (each["fix"] for each in found if each["check"] == "leftover files")
    assert str(shm) in stranger
    subprocess.run(stranger.partition(": ")[2], shell=True, check=True)
    assert len(list(shm.iterdir())) == 1
    command(server.url, *shlex.split(deserted.partition("rl-transport")[2]), "--yes")
    assert not list(shm.iterdir()) and checks(server.url)["leftover files"]["level"] == "ok"


@pytest.mark.core
def test_a_missing_shared_memory_directory_is_a_warning(server, monkeypatch, tmp_path):
    monkeypatch.setenv("RL_TRANSPORT_SHM_DIR", str(tmp_path / "none"))
    assert "RL_TRANSPORT_SHM_DIR" in checks(server.url)["shared memory"]["fix"]
    command(server.url, "doctor", "--strict", code=1)


def test_a_refused_login_is_a_problem_and_the_host_is_still_checked(start_redis):
    found = checks(start_redis(password="secret").url, code=1)
    assert found["server"]["level"] == "problem" and "shared memory" in found


@pytest.mark.gpu
def test_cuda_ipc_works_on_a_gpu(server):
    assert "has opened memory" in checks(server.url)["CUDA IPC"]["finding"]


def test_a_cluster_is_seen_whole(tmp_path):
    with Cluster(tmp_path) as cluster:
        for name in "abc":
            with rt.connect(cluster.url, name) as run:
                rt.Queue(run, "jobs").put(bytes(3 * 2**20))
        assert [each["run"] for each in as_json(cluster.url, "status")["runs"]] == [*"abc"]
        assert "bytes of 3 MiB" in command(cluster.url, "peek", "jobs", "--run", "b")
        cluster.nodes[2].client.config_set("maxmemory-policy", "allkeys-lru")
        assert f":{cluster.nodes[2].port})" in checks(cluster.url)["eviction"]["finding"]


def test_delete_asks_and_removes_one_run_only(start_redis, shm):
    server = start_redis()
    leave_a_file(server.url, "a*")
    others = set(server.client.keys()), set(shm.iterdir())
    leave_a_file(server.url, "a")
    assert "--run" in command(server.url, "delete", "--yes", code=2)
    with rt.connect(server.url, "a") as run:
        for answer in ("n\n", ""):
            output = command(server.url, "delete", "--run", "a", answer=answer, code=1)
            assert "1 process is still in this run" in output and "nothing was deleted" in output
        assert run.status()["objects"]
    assert "Deleted run a (1 item" in command(server.url, "delete", "--run", "a", answer="y\n")
    assert "has no run a" in command(server.url, "delete", "--run", "a", "--yes", code=1)
    assert (set(server.client.keys()), set(shm.iterdir())) == others


def test_serve_keeps_runs_in_its_directory(launch, tmp_path):
    for items in (1, 2):
        serving = launch(*SERVE, "--directory", tmp_path / "data")
        serving.until("Serving")
        url = shlex.split(serving.output)[1].removeprefix("RL_TRANSPORT_URL=")
        with rt.connect(url) as run, rt.Queue(run, "jobs") as queue:
            queue.put(1)
            assert queue.stats()["items"] == items
        if items == 1:
            rival = launch(
                *SERVE, "--url", f"unix://{tmp_path}/s", "--directory", tmp_path / "data"
            )
            rival.ends(1)
            assert "another local server is using" in rival.errors
        serving.process.send_signal(signal.SIGINT)
        serving.ends(130)


def test_serve_listens_at_a_url_and_leaves_nothing(launch, shm):
    address = f"127.0.0.1:{free_port()}"
    url = f"redis://:se%22cret@{address}"
    serving = launch(*SERVE, RL_TRANSPORT_URL=url)
    serving.until("Serving")
    assert "cret" not in serving.output + serving.errors
    leave_a_file(url, "a")
    with pytest.raises(rt.Unavailable, match="password"):
        rt.connect(f"redis://{address}")
    second = launch(*SERVE, "--url", url)
    second.ends(1)
    assert "in use" in second.errors and list(shm.iterdir())
    serving.process.terminate()
    serving.ends(143)
    assert not list(shm.iterdir())


def test_a_killed_serve_takes_its_server_along(launch, tmp_path, shm):
    path = tmp_path / "socket"
    serving = launch(*SERVE, "--url", f"unix://{path}")
    serving.until("Serving")
    leave_a_file(f"unix://{path}", "a")
    serving.process.kill()
    eventually(lambda: not path.exists())
    assert not list(shm.iterdir())


def test_serve_replaces_no_file(launch, tmp_path):
    (tmp_path / "mine").write_text("data")
    launch(*SERVE, "--url", f"unix://{tmp_path}/mine").ends(1)
    assert (tmp_path / "mine").read_text() == "data"


def test_serve_needs_a_password_beyond_loopback(launch):
    serving = launch(
        *SERVE, "--url", f"redis://0.0.0.0:{free_port()}", PATH=""
    )  # can start nothing
    serving.ends(2)
    assert "give a password" in serving.errors
