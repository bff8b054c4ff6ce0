"""`rl-transport launch`."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import rl_transport as rt
from rl_transport._tools.cli import main
from tests.cli.support import SLEEPS


def test_a_job_survives_the_restart_of_its_only_worker_and_leaves_nothing(job, shm):
    trainer = """
        import rl_transport as rt
        with rt.connect() as run, rt.TrainerFetcher(run) as fetcher:
            for number in range(4):
                with fetcher.fetch([number], timeout=60) as batch:
                    print(batch[0].via, len(batch.values[0]))
            print(sorted({member["role"] for member in run.status()["members"]}))
            fetcher.finish()
        sys.exit(7)
    """
    worker = """
        import rl_transport as rt
        with rt.connect() as run, rt.RolloutPublisher(run) as publisher:
            for number in publisher.requests():
                if number == 2 and not os.path.exists("died"):
                    open("died", "w").close()
                    os.kill(os.getpid(), signal.SIGKILL)
                publisher.store(bytes(100_000), number=number)
    """
    command = job(trainer=trainer, worker=worker)
    assert (
        command.ends(7)
        == "[trainer] shm 100000\n" * 4 + "[trainer] ['launch', 'trainer', 'worker 0']\n"
    )
    assert "worker 0 was ended by signal 9; restart 1 of 3" in command.errors
    assert not list(shm.iterdir())


def test_each_line_has_its_role_and_each_worker_its_variables(job, server):
    worker = """
        names = "WORKER NUM_WORKERS RUN URL".split()
        print(*(os.environ["RL_TRANSPORT_" + name] for name in names))
        sys.stderr.buffer.write(b"10%\\r" + b"x" * 200_000 + b"\\nno end")
    """
    share = ["--first-worker", 2, "--workers", 2, "--num-workers", 6]
    command = job("--url", server.url, "--run", "a b", *share, worker=worker)
    lines = sorted(command.ends().splitlines())
    assert lines == [f"[worker {n}] {n} 6 a b {server.url}" for n in (2, 3)]
    for text in ("10%", "x" * 200_000, "no end"):
        assert f"[worker 3] {text}" in command.errors.splitlines()


def test_each_launch_names_a_new_run(job, server):
    prints = "print(os.environ['RL_TRANSPORT_RUN'])"
    first, second = (job("--url", server.url, trainer=prints) for _ in range(2))
    assert first.ends() != second.ends()


def test_without_a_trainer_it_fails_if_a_worker_has_used_up_its_restarts(job):
    worker = "print('try'); sys.exit(os.environ['RL_TRANSPORT_WORKER'] == '1')"
    command = job("--workers", 2, "--restarts", 2, worker=worker)
    assert sorted(command.ends(1).splitlines()) == ["[worker 0] try", *["[worker 1] try"] * 3]
    assert "worker 1 exited with status 1, and has used up its restarts" in command.errors


def test_on_a_server_that_lives_on_what_is_stored_leaves_shared_memory_whole(
    job, server, join, run_name, shm
):
    worker = """
        import rl_transport as rt
        queue = rt.Queue(rt.connect(), "queue", via="shm")
        queue.put(b"kept" * 10**5)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    job("--url", server.url, "--run", run_name, "--restarts", 1, worker=worker).ends(1)
    assert not list(shm.iterdir())
    assert rt.Queue(join(), "queue").get(2, timeout=20).values == [b"kept" * 10**5] * 2


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_trainer_once_and_its_server_stays_for_it(job, sent):
    trainer = f"""
        import rl_transport as rt
        run, seen = rt.connect(), []
        signal.signal({int(sent)}, lambda *_: seen.append(1))
        print("ready")
        while not seen:
            time.sleep(0.01)
        rt.Queue(run, "checkpoints").put("saved")
        sys.exit(40 + len(seen))
    """
    command = job(trainer=trainer, worker=SLEEPS)
    command.until("[trainer] ready\n")
    command.until("[worker 0] up")
    os.killpg(command.process.pid, sent)
    command.ends(41)
    assert "restart" not in command.errors


def test_a_second_ctrl_c_kills_a_trainer_that_ignores_the_first(job):
    command = job(trainer=f"signal.signal(signal.SIGINT, signal.SIG_IGN); {SLEEPS}")
    command.until("[trainer] up")
    command.process.send_signal(signal.SIGINT)
    command.until("Ctrl-C again")
    command.process.send_signal(signal.SIGINT)
    command.ends(128 + signal.SIGKILL)


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143)])
def test_descendants_end_too_though_they_have_a_session_of_their_own(job, sent, code):
    worker = f"subprocess.Popen(['sleep', '100'], start_new_session=True); {SLEEPS}"
    command = job(worker=worker)
    command.until("[worker 0] up")
    command.process.send_signal(sent)
    command.ends(code)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "nothing to run"),
        (["--workers", 2, "--trainer", "true"], "no command"),
        (["--trainer", "'open"], "no command line"),
        (["--", "no-such-program"], "not a program"),
        (["--first-worker", 2, "true"], "needs --num-workers"),
        (["--first-worker", 2, "--num-workers", 2, "true"], "above --num-workers"),
        (["--num-workers", 2, "true"], "same --url and --run"),
        (["--trainer", "true", "--trainer", "true"], "one --trainer"),
        (["--fresh", "true"], "--fresh needs --trainer"),
        (["--role", "=true"], "must look like"),
        (["--role", "a:-1=true"], "must look like"),
        (["--role", "python a.py --seed=1"], "must look like"),
        (["--role", "a="], "--role a is empty"),
        (["--role", "a:10001=true"], "the limit is"),
        (["--role", "trainer=true"], "give that command with --trainer"),
        (["--role", "a=true", "--role", "a:2=true"], "given twice"),
        (["--role", "worker=true", "true"], "given twice"),
        (["--role", "a=no-such-program"], "not a program"),
        (["--role", "a=true", "--num-workers", 2], "applies to the role worker"),
        (["--url", "http://x", "true"], "the URL must look like"),
    ],
)
def test_a_mistake_gets_one_line(words, cause):
    result = CliRunner().invoke(main, ["launch", *map(str, words)])
    assert result.exit_code == 2 and cause in result.output and result.output.count("\n") == 1


def test_a_descendant_with_an_environment_of_its_own_ends_too(job):
    command = job(trainer="print(subprocess.Popen(['/bin/sleep', '100'], env={}).pid)")
    stat = Path("/proc", command.ends().split()[-1], "stat")
    with contextlib.suppress(FileNotFoundError):
        assert stat.read_text().split()[2] == "Z"


def test_workers_that_outlast_the_trainer_are_named(job):
    command = job(trainer="pass", worker=SLEEPS)
    command.ends()
    assert "ending worker 0, still running" in command.errors


def test_an_unquoted_trainer_gets_a_hint():
    words = ["launch", "--trainer", sys.executable, "train.py", "--", sys.executable, "work.py"]
    assert "put that whole command in quotes" in CliRunner().invoke(main, words).output
    words = ["launch", "--role", f"actor={sys.executable}", "act.py"]
    assert "put that whole command in quotes" in CliRunner().invoke(main, words).output
