"""Wrong names and URLs get a plain message, and no password is ever in it."""

import sys
import traceback

import pytest

import rl_transport as rt
from tests.archive.postgres import PASSWORD
from tests.archive.support import values
from tests.support import eventually

SECRET = "s3cret"


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("archive rollouts out.csv", 2, "ends in one of .jsonl"),
        ("archive rolouts out.jsonl --drain", 2, "has no queue 'rolouts'"),
        ("archive rollouts nowhere/out.jsonl", 1, "No such file or directory"),
        ("archive rollouts nowhere/out.db", 1, "unable to open database file"),
        ("archive rollouts sqlite://", 2, "needs a file"),
        ("load missing.jsonl rollouts", 1, "No such file or directory: 'missing.jsonl'"),
        ("load missing.db rollouts", 1, "No such file or directory: 'missing.db'"),
        ("load . rollouts", 1, "Is a directory"),
        ("load /dev/null rollouts --encoding utf-99", 2, "no text encoding 'utf-99'"),
        ("load /dev/null rollouts --timeout -1", 2, "must be at least 0"),
    ],
)
def test_a_mistake_gets_a_message(queue, invoke, tmp_path, words, code, message):
    result = invoke(*words.split())
    assert (result.exit_code, type(result.exception)) == (code, SystemExit)
    assert message in result.output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("postgresql+psycopg://tester:{secret}@{host}/postgres", "authentication failed"),
        ("postgresql+psycopg://tester@{host}/postgres?password={secret}", "authentication failed"),
        ("postgresql+psycopg://tester:{real}@{host}/absent", "does not exist"),
        ("postgresql+psycopg://tester:a@{secret}@{host}/postgres", "malformed"),
        ("postgresql+psycopg://tester:{secret}/postgres", "malformed"),
        ("postgresql+psycopg:/tester:{secret}@{host}/postgres.db", "SQL URL must be"),
        ("postgresql+pg8000://tester:{secret}@{host}/postgres", "needs a driver"),
        ("nonsense://tester:{secret}@{host}/postgres", "nonsense"),
    ],
)
def test_no_password_shows(queue, postgres, invoke, url, message):
    url = url.format(secret=SECRET, real=PASSWORD, host=f"127.0.0.1:{postgres.port}")
    with pytest.raises((ValueError, rt.Unavailable), match=message) as caught:
        rt.archive(queue, url, drain=True)
    shown = "".join(traceback.format_exception(caught.value)) + invoke("load", url, "q").output
    assert message in shown
    assert SECRET not in shown and PASSWORD not in shown


def test_swapped_arguments_do_not_store_a_password(run, postgres, invoke):
    result = invoke("load", "rollouts", postgres.url("postgres"))
    assert "wrong order" in result.output and PASSWORD not in result.output
    assert run.status()["objects"] == []


@pytest.mark.parametrize("target", ["postgres"], indirect=True)
def test_a_connection_dropped_while_idle_is_made_again(queue, postgres, target, background):
    archived = background(rt.archive, queue, target)
    eventually(lambda: "archive" in queue.groups())
    database = target.rpartition("/")[2]
    sessions = f"pg_stat_activity WHERE datname = '{database}'"
    postgres.execute(f"SELECT pg_terminate_backend(pid, 20000) FROM {sessions}")
    queue.put("after")
    queue.finish()
    assert (archived.result(60), values(target)) == (1, ["after"])


def test_without_sqlalchemy_the_extra_is_named(queue, launch, server, run_name):
    program = (
        "import sys; sys.modules['sqlalchemy'] = None; import rl_transport.__main__ as m; m.main()"
    )
    words = ["archive", "rollouts", "out.db", "--url", server.url, "--run", run_name]
    command = launch(sys.executable, "-c", program, *words)
    command.ends(2)
    assert "[sql] extra" in command.errors


def test_a_name_that_is_no_queue_or_buffer_creates_nothing(server, join, invoke, tmp_path):
    keys = set(server.client.keys())
    assert "no run" in invoke("archive", "rollouts", "out.parquet").output
    assert set(server.client.keys()) <= keys
    run = join()
    rt.Queue(run, "rollouts")
    rt.Table(run, "rows")
    for name, message in [("rolouts", "buffers are: 'rollouts'"), ("rows", "add --stage")]:
        result = invoke("archive", name, "out.parquet")
        assert result.exit_code == 2 and message in result.output
    assert (len(run.status()["objects"]), list(tmp_path.iterdir())) == (2, [])
