"""What the commands say of errors, launches and long lists, and which run they mean."""

import builtins
import contextlib

import pytest

import rl_transport as rt
from rl_transport._run.handle import client_of
from rl_transport._run.launch import report_loss
from tests.cli.support import command


def chained():
    error = ValueError("outer\nadvice")
    error.__cause__ = KeyError("inner")
    return error


def noted():
    error = ValueError("plain")
    error.__notes__ = ["a note"]
    return error


ERRORS = [
    (
        RuntimeError("CUDA error: illegal access\nadvice\n"),
        "RuntimeError: CUDA error: illegal access",
    ),
    (chained(), "ValueError: outer"),
    (noted(), "ValueError: plain"),
    (SystemExit(3), "SystemExit: 3"),
    (SystemExit("bad flag\nusage"), "SystemExit: bad flag"),
    (KeyboardInterrupt(), "KeyboardInterrupt"),
    (OSError("first\n" + "filler\n" * 5000), "OSError: first"),
    (OSError("quoted\nTraceback (most recent call last):\nKeyError: 1"), "OSError: quoted"),
]
if group := getattr(builtins, "ExceptionGroup", None):
    said = "ExceptionGroup: tasks (1 sub-exception), first ValueError: outer"
    ERRORS.append((group("tasks", [chained()]), said))


def fail(run, error):
    with contextlib.suppress(type(error)), run:
        raise error


@pytest.mark.parametrize(("error", "headline"), ERRORS, ids=range(len(ERRORS)))
def test_an_error_is_named_by_its_type_and_first_line(join, error, headline):
    fail(join(), error)
    assert join().status()["members"][-1]["condition"] == f"failed with {headline}"


def test_a_rank_hears_the_first_line_of_another_ranks_error(join):
    runs = [join(), join()]
    ranks = [rt.Weights(run, rank=rank, world_size=2) for rank, run in enumerate(runs)]
    fail(runs[1], RuntimeError("NCCL error\nadvice"))
    with pytest.raises(rt.WorkerFailed, match=r"failed: RuntimeError: NCCL error$"):
        ranks[0].publish({"a": 1}, timeout=10)


def test_status_says_what_it_leaves_out(join, server, run_name):
    for number in range(7):
        fail(join(), ValueError(number))
    said = command(server.url, "status", "--run", run_name)
    assert "... and 2 more that failed or died earlier" in said
    assert "... and 4 more of the tracebacks" in said
    assert "forgotten" not in said


@pytest.mark.slow
def test_status_says_that_the_server_has_forgotten_members(join, server, run_name):
    for _ in range(501):
        join().close()
    said = command(server.url, "status", "--run", run_name)
    assert "(500 closed, and earlier ones that are forgotten)" in said


def test_a_launcher_does_not_hide_how_the_job_ended(join, server, run_name):
    launcher = join(role="launch")
    launcher.begin()
    fail(join(role="trainer"), ValueError("no loss"))
    report_loss(client_of(rt.Queue(launcher, "q")).seat().member, "actor", 0, 2, "exit 3\nmore")
    said = launcher.status()["diagnosis"]
    assert said.startswith("no process is connected but the launcher; trainer (process")
    assert said.endswith("no loss; 1 of 2 in the role actor failed for good (exit 3)")
    metrics = command(server.url, "metrics", "--once", "--run", run_name)
    assert f'rl_transport_lost_processes{{role="actor",run="{run_name}"}} 1.0' in metrics
    assert f'rl_transport_launch_age_seconds{{run="{run_name}",state="running"}}' in metrics
    launcher.close()
    said = command(server.url, "status", "--run", run_name)
    assert "launch closed, begun " in said
    assert "no process is connected; trainer (process" in said


@pytest.mark.parametrize("words", [["status"], ["top", "--count", 1], ["metrics", "--once"]])
def test_the_environment_names_the_run(join, server, run_name, words):
    join(), join(run=f"other-{run_name}")
    said = command(server.url, *words, RL_TRANSPORT_RUN=run_name)
    assert run_name in said and f"other-{run_name}" not in said
    assert f"other-{run_name}" in command(server.url, *words, RL_TRANSPORT_RUN="")


def test_delete_never_takes_the_run_from_the_environment(join, server, run_name):
    run = join()
    assert "--run" in command(server.url, "delete", "--yes", code=2, RL_TRANSPORT_RUN=run_name)
    assert run.status()["members"]


def test_doctor_checks_a_host_before_its_run_exists(start_redis):
    assert "shared memory" in command(start_redis().url, "doctor", RL_TRANSPORT_RUN="to-come")
