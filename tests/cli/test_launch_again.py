"""`rl-transport launch` on a run that has been launched before, or from another host."""

import contextlib
import os
import signal
import stat
import sys

import pytest

import rl_transport as rt
from rl_transport._server.local import ServerAtUrl
from rl_transport._tools.cli.launch.kept import folder_of
from tests.cli.support import SLEEPS
from tests.support import eventually

STORES = """
    import rl_transport as rt
    run = rt.connect()
    run.begin(fresh=True)
    queue = rt.Queue(run, "queue", via="shm")
    found = queue.stats()["items"]
    if found:
        batch = queue.get(found, timeout=20)
        assert batch.values == [b"kept" * 10**5] * found
        batch.release()
    queue.put(b"kept" * 10**5)
    print("found", found)
    time.sleep(float(os.environ.get("STAY", 0)))
"""
AWAITS_SIGNAL = f"signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0)); {SLEEPS}"


@pytest.fixture
def shared(server, run_name):
    return "--url", server.url, "--run", run_name


def status_of(server, run_name):
    with rt.Observer(server.url) as observer:
        return observer.status(run_name)


def test_a_named_private_run_carries_on_until_it_is_emptied(job, shm, tmp_path):
    first = job("--run", "ppo", trainer=STORES)
    assert first.ends() == "[trainer] found 0\n"
    folder = tmp_path / "state/rl-transport/runs/ppo"
    assert f"kept in {folder}, and starts empty" in first.errors
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700 and not list(shm.iterdir())
    second = job("--run", "ppo", trainer=STORES)
    assert second.ends() == "[trainer] found 1\n"
    assert "which ended well, with 1 stored item\n" in second.errors
    assert job("--run", "ppo", "--fresh", trainer=STORES).ends() == "[trainer] found 0\n"


@pytest.mark.parametrize(
    "tear", [None, b"*3\r\n$4\r\nHSET\r\n$90\r\nrlt" + bytes(70_000)], ids=bool
)
def test_a_kept_run_carries_on_at_once_after_a_kill(job, tmp_path, tear):
    first = job("--run", "ppo", trainer=STORES, STAY="100")
    first.until("found 0")
    for pid in first.family() if tear else [first.process.pid]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    if tear:
        first.ends(-signal.SIGKILL)
        with next(tmp_path.glob("state/**/*.incr.aof")).open("ab") as file:
            file.write(tear)
    second = job("--run", "ppo", trainer=STORES)
    assert second.ends() == "[trainer] found 1\n"
    assert "which was killed" in second.errors


def test_fresh_gets_over_damaged_data(job, tmp_path):
    job("--run", "ppo", trainer="pass").ends()
    next(tmp_path.glob("state/**/*.incr.aof")).write_bytes(b"nonsense\r\n")
    refused = job("--run", "ppo", trainer="pass")
    refused.ends(1)
    assert f"cannot be kept in {tmp_path}" in refused.errors
    assert job("--run", "ppo", "--fresh", trainer=STORES).ends() == "[trainer] found 0\n"


def test_with_fakeredis_it_says_that_nothing_is_kept(job):
    command = job("--run", "ppo", trainer="pass", PATH=os.path.dirname(sys.executable))
    command.ends()
    assert "nothing is kept for a later launch" in command.errors


def test_any_name_has_a_folder_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", "relative")
    names = ["..", ".", "a/b", "a_b", "a b", "/", "\udcff", "x" * 4096, "x" * 4095]
    folders = {folder_of(name).resolve() for name in names}
    assert len(folders) == len(names) and max(len(each.name) for each in folders) < 100
    assert {each.parent for each in folders} == {tmp_path / ".local/state/rl-transport/runs"}


@pytest.mark.parametrize("is_private", [False, True])
def test_a_second_live_launch_is_refused_and_touches_nothing(job, shared, is_private):
    where = shared[2 * is_private :]
    first = job(*where, trainer=STORES, STAY="100")
    first.until("found 0")
    second = job(*where, "--fresh", trainer="print('started')")
    assert second.ends(1) == ""
    (line,) = second.errors.splitlines()
    assert f"process {first.process.pid} on" in line and "still running" in line
    first.process.terminate()
    first.ends(143)
    assert job(*where, trainer=STORES).ends() == "[trainer] found 1\n"


def test_a_token_in_the_environment_is_neither_used_nor_passed_on(job, shared):
    prints = "print('token', os.environ.get('RL_TRANSPORT_LAUNCH'));"
    first = job(*shared, trainer=prints + SLEEPS)
    first.until("up")
    inherited = {"RL_TRANSPORT_LAUNCH": first.output.split()[2], "RL_TRANSPORT_ROLE": "trainer"}
    job(*shared, trainer="pass", **inherited).ends(1)
    assert job(*shared, worker=prints, **inherited).ends() == "[worker 0] token None\n"


@pytest.mark.slow
def test_workers_wait_for_a_launch_outlive_one_that_fails_and_end_with_one_that_succeeds(
    job, shared, server, run_name
):
    job(*shared, trainer="pass").ends()
    other = job(*shared, worker=SLEEPS)
    other.until("is over; waiting for a trainer")
    assert other.output == ""
    head = job(*shared, "--fresh", trainer=SLEEPS)
    other.until("[worker 0] up")
    head.process.terminate()
    head.ends(143)
    assert status_of(server, run_name)["launch"]["state"] == "failed"
    head = job(*shared, trainer=AWAITS_SIGNAL)
    head.until("up")
    assert other.process.poll() is None
    head.process.send_signal(signal.SIGUSR1)
    head.ends()
    assert other.ends().count("up") == 1
    assert "the launch has ended well; ending worker 0" in other.errors


@pytest.mark.slow
def test_workers_do_not_start_into_a_launch_whose_owner_was_killed(job, shared):
    head = job(*shared, trainer=SLEEPS)
    head.until("up")
    head.process.kill()
    other = job(*shared, worker="print('started')")
    other.until("has fallen silent; waiting for a trainer")
    assert other.output == ""
    job(*shared, trainer=SLEEPS)
    assert other.ends() == "[worker 0] started\n"


def test_on_a_private_server_workers_never_wait(job):
    job("--run", "ppo", trainer="pass").ends()
    assert job("--run", "ppo", worker="sys.exit(3)").ends(1) == ""


def test_a_role_fails_on_all_hosts_together_and_a_new_start_takes_a_loss_back(
    job, shared, server, run_name
):
    def host(first, **programs):
        share = "--num-workers", 2, "--first-worker", first, "--restarts", 0
        return job(*shared, *share, **programs)

    def losses():
        return [(each["lost"], each["of"]) for each in status_of(server, run_name)["losses"]]

    host(1, worker="sys.exit('no GPU')").ends(1)
    assert losses() == [(1, 2)]
    host(1, worker="pass").ends()
    assert losses() == []
    waits = "import rl_transport as rt; rt.Queue(rt.connect(), 'queue').get(1)"
    head = host(0, trainer=waits, worker="sys.exit(1)")
    eventually(lambda: losses() == [(1, 2)], 60)
    host(1, worker="sys.exit('no GPU')").ends(1)
    head.ends(1)
    assert "every process of the role worker has failed for good" in head.errors
    assert "WorkerFailed" in head.errors and "no GPU" in head.errors


@pytest.mark.slow
def test_a_server_that_is_away_ends_nothing(job, tmp_path):
    path = tmp_path / "s"
    url, settings = f"unix://{path}", {"port": "0", "unixsocket": str(path)}
    head = job("--url", url, "--run", "a", trainer=AWAITS_SIGNAL)
    head.until("waiting up to")
    with ServerAtUrl(url, settings, tmp_path / "data"):
        head.until("[trainer] up")
    with pytest.raises(rt.Unavailable), rt.Observer(url, timeout=7) as observer:
        observer.runs()
    with ServerAtUrl(url, settings, tmp_path / "data") as server:
        head.process.send_signal(signal.SIGUSR1)
        head.ends()
        assert status_of(server, "a")["launch"]["state"] == "closed"
