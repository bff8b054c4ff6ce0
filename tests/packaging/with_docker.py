"""The Compose files on a real engine. `scripts/test --docker` runs these."""

import contextlib
import os
import shutil
import subprocess
import textwrap
import uuid

import numpy as np
import pytest
import redis

import rl_transport as rt
from tests.commands import ROOT
from tests.support import eventually, free_port

pytestmark = pytest.mark.timeout(1200)
either_way = pytest.mark.parametrize("password", ["", "s3cret-word"], ids=["open", "password"])


@pytest.fixture(scope="module")
def compose_program():
    for words in (["docker", "compose"], ["docker-compose"], ["podman", "compose"]):
        if (
            shutil.which(words[0])
            and not subprocess.run([*words, "ls"], capture_output=True).returncode
        ):
            return words
    pytest.fail("No engine answers: start Docker or Podman, and install Compose 2.")


@pytest.fixture
def stack(compose_program):
    """`stack(file, password)` gives a function that runs Compose on a project of its own."""

    def open_stack(file, password):
        project = [
            *compose_program,
            "--file",
            file,
            "--project-name",
            f"rlt-{uuid.uuid4().hex[:8]}",
        ]
        variables = {"REDIS_PASSWORD": password, "REDIS_PORT": str(free_port()), "WORKERS": "2"}

        def compose(*words):
            done = subprocess.run(
                [*project, *words],
                cwd=ROOT,
                env={**os.environ, **variables},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
            return done.stdout

        compose.url = f"redis://:{password}@127.0.0.1:{variables['REDIS_PORT']}"
        cleanup.callback(
            compose, "--profile", "demo", "down", "--volumes", "--rmi", "local", "-t", "1"
        )
        return compose

    with contextlib.ExitStack() as cleanup:
        yield open_stack


@either_way
def test_the_demo_solves_cartpole(stack, password):
    compose = stack("docker-compose.yml", password)
    compose("--profile", "demo", "up", "--build", "--detach")
    assert "Solved CartPole-v1" in compose("--profile", "demo", "logs", "--follow", "trainer")


def test_a_payload_goes_by_shared_memory_between_containers(stack):
    compose = stack("docker-compose.yml", "")
    start = (
        "import numpy as np, rl_transport as rt\nqueue = rt.Queue(rt.connect(), 'q', via='auto')\n"
    )
    reader = """
        with queue.get(timeout=300) as batch:
            said = batch[0].via, int(batch[0].value.sum())
        rt.Queue(rt.connect(), "answers").put(said)
    """
    compose("--profile", "demo", "build")
    compose("run", "--detach", "--rm", "trainer", "python", "-c", start + textwrap.dedent(reader))
    with rt.connect(compose.url) as run:
        eventually(lambda: any(entry["waits"] for entry in run.status()["objects"]), 120)
        compose("run", "--rm", "workers", "python", "-c", start + "queue.put(np.ones(10**6))")
        assert rt.Queue(run, "answers").get(timeout=120).values == [("shm", 10**6)]


@pytest.mark.parametrize("stop", ["stop", "kill"])
def test_a_queue_survives_a_restart_of_the_redis_container(stack, stop):
    compose = stack("docker-compose.yml", "")
    compose("up", "--wait")
    with rt.connect(compose.url) as run, rt.Queue(run, "rollouts") as queue:
        queue.put_many([np.full(10**length, length) for length in range(7)])
        compose(stop, "redis")
        compose("up", "--wait")
        values = queue.get(7, timeout=120).values
    assert [(len(value), value[-1]) for value in values] == [(10**n, n) for n in range(7)]


@either_way
def test_the_cluster_serves_the_host(stack, password):
    stack("docker-compose.cluster.yml", password)("up", "--wait")
    with rt.connect(f"redis://:{password}@127.0.0.1:7000") as run, rt.Queue(run, "q") as queue:
        queue.put(sent := np.arange(4 * 10**6))
        for port in (7000, 7001, 7002):
            with redis.Redis("127.0.0.1", port, password=password or None, protocol=2) as shard:
                assert shard.keys("*:chunk:*")
        assert (queue.get(timeout=120).values[0] == sent).all()
