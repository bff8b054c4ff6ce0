"""The roles of `rl-transport launch`, their failures, and their share of the host."""

import os
import shlex
import signal
import subprocess
import sys

import pytest

import rl_transport as rt
from rl_transport._tools.cli.launch import exits
from rl_transport._tools.cli.launch.resources import thread_variables
from tests.cli.support import python
from tests.support import eventually


def test_each_role_has_its_own_indices_and_count(job, server):
    prints = """
        names = "WORKER", "NUM_WORKERS", "ROLE"
        print(*(os.environ.get("RL_TRANSPORT_" + name) for name in names))
    """
    share = "--url", server.url, "--run", "roles", "--first-worker", 4, "--num-workers", 5
    roles = {"actor:2": prints, "reward": prints, "idle:0": prints}
    assert sorted(job(*share, trainer=prints, worker=prints, roles=roles).ends().splitlines()) == [
        "[actor 0] 0 2 actor 0",
        "[actor 1] 1 2 actor 1",
        "[reward 0] 0 1 reward 0",
        "[trainer] None 5 trainer",
        "[worker 4] 4 5 worker 4",
    ]


def test_a_trainer_that_waits_hears_why_a_role_has_failed(job, server, run_name):
    waits = "import rl_transport as rt; rt.TrainerFetcher(rt.connect()).fetch([0])"
    fails = "print('noise\\n' * 10**4, file=sys.stderr); sys.exit('no GPU')"
    command = job("--url", server.url, "--run", run_name, trainer=waits, roles={"actor": fails})
    command.ends(1)
    assert "WorkerFailed" in command.errors and "[trainer] no GPU" in command.errors
    with rt.Observer(server.url) as observer:
        (loss,) = observer.status(run_name)["losses"]
    first, *rest = loss["cause"].splitlines()
    assert first.startswith("actor 0 on ") and "status 1, and has used up its restarts" in first
    assert rest == [*["noise"] * 18, "", "no GPU"]


@pytest.mark.slow
def test_a_trainer_that_does_not_wait_may_save_before_the_job_fails(job):
    trainer = """
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(6), print("saved"), sys.exit(0)))
        time.sleep(100)
    """
    command = job("--restarts", 0, trainer=trainer, worker="sys.exit(2)")
    assert command.ends(1) == "[trainer] saved\n"


def test_a_worker_that_does_not_catch_finished_has_not_failed(job):
    trainer = """
        import rl_transport as rt
        run = rt.connect()
        rt.Queue(run, "queue").finish()
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
        print("saving")
        time.sleep(100)
    """
    worker = "import rl_transport as rt; rt.Queue(rt.connect(), 'queue').get(1)"
    command = job(trainer=trainer, worker=worker)
    command.until("worker 0 has stopped at Finished")
    command.until("saving")
    command.process.send_signal(signal.SIGUSR1)
    command.ends()
    assert "restart" not in command.errors and "failed" not in command.errors


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("raise Finished('two\\nlines')", True),
        ("atexit.register(lambda: 1 / 0); raise Finished", True),
        ("try: raise Finished\nexcept Finished: 1 / 0", False),
        ("t = Thread(target=exec, args=('raise Finished', vars())); t.start(); t.join()", False),
        ("raise ValueError('rl_transport.Finished')", False),
    ],
)
def test_only_the_exception_that_ended_the_process_counts(code, expected):
    imports = "import atexit; from threading import Thread; from rl_transport import Finished\n"
    done = subprocess.run(python(f"{imports}{code}\nsys.exit(1)"), capture_output=True, text=True)
    assert exits.is_uncaught_finished(done.returncode, done.stderr) is expected


def test_thread_pools_share_the_cores_unless_the_user_has_sized_them(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(os, "environ", {"MKL_NUM_THREADS": "7"})
    sizes = thread_variables(5, ["python"])
    assert "MKL_NUM_THREADS" not in sizes
    assert sizes["OMP_NUM_THREADS"] == sizes["OPENBLAS_NUM_THREADS"] == "3"
    assert thread_variables(40, ["python"])["NUMEXPR_NUM_THREADS"] == "1"
    assert thread_variables(1, ["python"]) == {}
    assert thread_variables(5, ["env", "OMP_NUM_THREADS=8", "python"]) == {}


def test_open_files_are_raised_for_the_launcher_alone_or_the_job_is_refused(launch):
    start = "exec rl-transport launch --workers 60 -- sh -c 'ulimit -n; sleep 1'"
    lines = launch("sh", "-c", f"ulimit -Sn 64; {start}").ends().splitlines()
    assert sorted(lines) == sorted(f"[worker {index}] 64" for index in range(60))
    refused = launch("sh", "-c", f"ulimit -n 64; {start}")
    assert refused.ends(1) == "" and "the hard limit is 64" in refused.errors


@pytest.mark.slow
def test_workers_with_stubborn_children_restart_side_by_side(launch):
    worker = """
        date +%s; [ -e $RL_TRANSPORT_WORKER ] && exit
        touch $RL_TRANSPORT_WORKER; trap '' TERM; sleep 100 & exit 1
    """
    output = launch("rl-transport", "launch", "--workers", 4, "sh", "-c", worker).ends()
    times = [int(line.split()[-1]) for line in output.splitlines()]
    assert len(times) == 8 and 4 <= max(times) - min(times) < 15


def test_sigterm_ends_a_job_whose_output_nobody_reads(tmp_path, shm):
    chatty = f"""
        signal.signal(signal.SIGTERM, lambda *_: (os.write(1, b"saving\\n" * 10**6), os._exit(9)))
        os.write(2, b"line\\n" * 20_000)
        open({str(tmp_path / "up")!r}, "w").close()
        while True:
            os.write(1, b"line\\n" * 1000)
    """
    trainer = shlex.join(python(chatty))
    words = [sys.executable, "-m", "rl_transport", "launch", "--trainer", trainer]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            eventually((tmp_path / "up").exists, 60)
            process.terminate()
            assert process.wait(60) == 9
        finally:
            process.kill()
