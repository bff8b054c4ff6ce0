import uuid

import pytest
from click.testing import CliRunner

import rl_transport as rt
from rl_transport._tools.cli import main
from tests.archive.postgres import Postgres
from tests.commands import launch

__all__ = ["launch"]


@pytest.fixture(scope="session")
def postgres():
    server = Postgres()
    yield server
    server.stop()


@pytest.fixture(params=["jsonl", "sqlite", "postgres"])
def target(request, tmp_path):
    """An archive that does not exist yet, of each kind."""
    if request.param != "postgres":
        return str(tmp_path / f"archive.{request.param}")
    server, database = request.getfixturevalue("postgres"), f"d{uuid.uuid4().hex}"
    server.execute(f"CREATE DATABASE {database}")
    return server.url(database)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "archive.jsonl"


@pytest.fixture
def run(join):
    return join()


@pytest.fixture
def queue(run):
    """A queue whose trainer is known."""
    return rt.Queue(run, "rollouts", groups=["default"])


@pytest.fixture
def restored(run):
    return rt.Queue(run, "restored")


@pytest.fixture
def command(launch, server, run_name):
    return lambda *words: launch("rl-transport", *words, "--url", server.url, "--run", run_name)


@pytest.fixture
def invoke(server, run_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: CliRunner().invoke(main, [*words, "--url", server.url, "--run", run_name])
