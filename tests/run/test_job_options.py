"""What a launcher tells a process: its run, index and role, and how long to wait for others."""

import concurrent.futures
import pickle

import pytest

import rl_transport as rt
from tests.faults.objects import Episodes, Queue, Replay, Table
from tests.support import eventually


def test_arguments_default_to_the_environment(server, run_name, monkeypatch):
    for name, value in {"URL": server.url, "RUN": run_name, "WORKER": 2, "NUM_WORKERS": 3}.items():
        monkeypatch.setenv(f"RL_TRANSPORT_{name}", str(value))
    with rt.connect() as run, rt.connect(run="") as other:
        assert (run.name, other.name) == (run_name, "")
        assert rt.RolloutPublisher(run).store("episode") == 2
        assert rt.RolloutPublisher(run, 0).store("episode") == 0
        monkeypatch.setenv("RL_TRANSPORT_WORKER", "two")
        with pytest.raises(ValueError, match="RL_TRANSPORT_WORKER must be a whole number"):
            rt.RolloutPublisher(run)
        monkeypatch.delenv("RL_TRANSPORT_WORKER")
        with pytest.raises(ValueError, match="RL_TRANSPORT_WORKER is not set"):
            rt.RolloutPublisher(run)
        other.delete()


def test_a_role_names_its_process_in_status_and_errors(join):
    queue = rt.Queue(join(), "queue")
    run = pickle.loads(pickle.dumps(join(role="reward %é 1")))
    with pytest.raises(KeyError), run:
        (writer := rt.Queue(run, "queue")).put(0)
        assert run.status()["members"][-1]["role"] == "reward %é 1"
        raise KeyError("broken")
    queue.get().ack()
    del writer
    with pytest.raises(rt.WorkerFailed, match="reward %é 1, process"):
        queue.get(timeout=20)


def test_connect_waits_for_a_server_that_starts_late(start_redis, background):
    server = start_redis()
    server.kill()
    with pytest.raises(rt.Unavailable):
        rt.connect(server.url, connect_timeout=0.05)
    connecting = background(rt.connect, server.url, connect_timeout=60, reconnect_timeout=0)
    with pytest.raises(concurrent.futures.TimeoutError):
        connecting.result(0.3)
    server.start()
    connecting.result().close()


def fail_after_a_write(run, kind):
    with pytest.raises(KeyError), run:
        writer = kind(run)
        writer.write(0, "first")
        raise KeyError("broken")


@pytest.mark.parametrize("kind", [Episodes, Queue, Table, Replay])
def test_a_reader_waits_for_a_replacement(join, server, run_name, background, kind):
    reader = kind(join(replacement_timeout=60))
    fail_after_a_write(join(), kind)
    assert reader.read(0) == "first"
    waiting = background(reader.read, 1)
    eventually(lambda: waiting.done() or server.client.pubsub_shardchannels(f"*{run_name}*:data"))
    (writer := kind(join())).write(1, "second")
    assert waiting.result() == "second" and writer.handle.stats()["produced"] == 2


@pytest.mark.parametrize("kind", [Episodes, Queue])
def test_without_a_replacement_it_fails_in_the_end(join, kind, monkeypatch):
    monkeypatch.setenv("RL_TRANSPORT_REPLACEMENT_TIMEOUT", "0.3")
    reader = kind(join())
    fail_after_a_write(join(), kind)
    reader.read(0)
    with pytest.raises(rt.WorkerFailed, match="broken"):
        reader.read(1)
