"""The services' own commands, as local processes with a free port in place of the container's."""

import collections
import re
import shlex
import time

import pytest
import redis
import yaml

import rl_transport as rt
from tests.commands import ROOT
from tests.support import eventually, free_port, server_program


def services(file="docker-compose.yml", **variables):
    """The file's services, with variables filled in as Compose does it."""

    def fill(match):
        return "$" if match[0] == "$$" else variables.get(match[1]) or match[2]

    def filled(node):
        if isinstance(node, dict):
            return {key: filled(value) for key, value in node.items()}
        if isinstance(node, list):
            return list(map(filled, node))
        return re.sub(r"\$\$|\$\{(\w+):-([^}]*)\}", fill, node) if isinstance(node, str) else node

    return filled(yaml.safe_load((ROOT / file).read_text())["services"])


def swapped(text, old, new):
    assert old in text
    return text.replace(old, str(new))


class Stack:
    def __init__(self, launch, directory, **variables):
        self.launch, self.directory, self.port = launch, directory, free_port()
        self.services = services(**variables)

    def start_redis(self):
        line = shlex.join(self.services["redis"]["command"][1:])
        line = swapped(line, "--port 6379", f"--port {self.port} --bind 127.0.0.1")
        line = swapped(line, "/data", shlex.quote(str(self.directory)))
        server = self.launch(server_program(), *shlex.split(line))
        eventually(self.is_healthy)
        return server

    def is_healthy(self, **environment):
        service = self.services["redis"]
        kind, line = service["healthcheck"]["test"]
        assert kind == "CMD-SHELL"
        line = swapped(line, "-p 6379", f"-p {self.port}")
        check = self.launch("sh", "-c", line, **{**service["environment"], **environment})
        return check.process.wait(30) == 0

    def start(self, name, *swaps):
        line = self.services[name]["command"]
        for old, new in swaps:
            line = swapped(line, old, new)
        url = self.services[name]["environment"]["RL_TRANSPORT_URL"]
        url = swapped(url, "redis:6379", f"127.0.0.1:{self.port}")
        return self.launch(*shlex.split(line), RL_TRANSPORT_URL=url)


@pytest.mark.parametrize(
    "password", [pytest.param("", marks=pytest.mark.slow), "s3cret-word"], ids=["open", "password"]
)
def test_the_demo_profile_solves_cartpole(launch, tmp_path, password):
    stack = Stack(launch, tmp_path, REDIS_PASSWORD=password, WORKERS="2")
    assert not stack.is_healthy()
    stack.start_redis()
    assert stack.is_healthy(REDIS_PASSWORD="") == (not password)
    workers, trainer = stack.start("workers"), stack.start("trainer")
    assert "Solved CartPole-v1" in trainer.ends()
    workers.ends()


def test_redis_is_capped_evicts_nothing_and_keeps_its_data(launch, tmp_path):
    stack = Stack(launch, tmp_path, REDIS_MAXMEMORY="64mb")
    server = stack.start_redis()
    with redis.Redis("127.0.0.1", stack.port, protocol=2) as client:
        memory = client.info("memory")
        assert (memory["maxmemory"], memory["maxmemory_policy"]) == (64 << 20, "noeviction")
        client.set("kept", "yes")
        server.kill()
        stack.start_redis()
        assert client.get("kept") == b"yes"


@pytest.mark.slow
def test_the_gpu_profile_s_commands_train_on_a_cpu(launch, tmp_path):
    stack = Stack(launch, tmp_path)
    stack.start_redis()
    local = [("scripts/", f"{shlex.quote(str(ROOT))}/scripts/"), ("--device cuda", "--device cpu")]
    workers = [stack.start(f"gpu-worker-{index}", *local) for index in (0, 1)]
    stack.start("gpu-trainer", *local, ("/checkpoints", "saved --goal 30")).ends()
    assert list(tmp_path.glob("*/saved/trainer.pt"))
    for worker in workers:
        worker.ends()


def test_what_compose_s_own_validation_lets_pass():
    clients = services()
    server = clients.pop("redis")
    assert server["ports"] == ["127.0.0.1:6379:6379"] and server["volumes"][0].endswith(":/data")
    assert server["ipc"] == "shareable" and "profiles" not in server
    for client in clients.values():
        assert (ROOT / client["build"]["context"] / "Dockerfile").is_file()
        if client["profiles"] != ["gpu"]:
            assert client["ipc"] == "service:redis" and "pid" not in client


def gpu_users():
    return {name: service for name, service in services().items() if "deploy" in service}


def test_the_gpu_containers_share_namespaces_that_outlast_redis_and_each_other():
    users = gpu_users()
    (shared,) = {service[kind] for service in users.values() for kind in ("pid", "ipc")}
    name = shared.removeprefix("service:")
    assert name not in ("redis", *users)
    holder = services()[name]
    assert (holder["command"], holder["profiles"]) == ("sleep infinity", ["gpu"])
    assert (holder["ipc"], holder["shm_size"]) == ("shareable", "2gb")
    assert all({"redis", name} <= service["depends_on"].keys() for service in users.values())
    assert all(service["restart"].startswith("on-failure") for service in users.values())


def test_the_gpu_containers_ask_for_the_cuda_that_the_image_is_built_for():
    """Torch's CUDA build requires the cuda-bindings of its own major version of CUDA."""
    pins = (ROOT / "requirements-dev.txt").read_text()
    major = re.search(r"^cuda-bindings==(\d+)", pins, re.MULTILINE)[1]
    asked = [service["environment"].get("NVIDIA_REQUIRE_CUDA") for service in gpu_users().values()]
    assert asked == [f"cuda>={major}.0"] * 3


def test_the_cluster_forms_spreads_data_and_comes_back_with_it(launch, tmp_path):
    shards = services("docker-compose.cluster.yml", REDIS_PASSWORD="s3cret-word")
    former = shards.pop("cluster")
    assert former["ports"] == [f"127.0.0.1:{port}:{port}" for port in (7000, 7001, 7002)]
    assert [shard["network_mode"] for shard in shards.values()] == ["service:cluster"] * 3
    ports = collections.defaultdict(free_port)

    def local(line):
        return re.sub(r"\b1?700\d\b", lambda match: str(ports[match[0]]), line)

    def is_healthy():
        line = local(former["healthcheck"]["test"][1])
        return launch("sh", "-c", line, **former["environment"]).process.wait(30) == 0

    def up():
        started = [launch(*map(local, former["command"]), **former["environment"])]
        for name, shard in shards.items():
            (tmp_path / name).mkdir(exist_ok=True)
            line = swapped(local(shard["command"]), "/data", shlex.quote(str(tmp_path / name)))
            started.append(launch(server_program(), *shlex.split(line)[1:], "--bind", "127.0.0.1"))
        eventually(lambda: time.sleep(0.2) or is_healthy(), 60)
        return started

    assert not is_healthy()
    url, value = local("redis://:s3cret-word@127.0.0.1:7000"), bytes(range(256)) * 200_000
    first = up()
    with rt.connect(url) as run:
        rt.Weights(run, via="redis").publish(value)
    for port in ("7000", "7001", "7002"):
        with redis.Redis("127.0.0.1", ports[port], password="s3cret-word", protocol=2) as client:
            assert client.keys("*:chunk:*")
    for command in first:
        command.kill()

    second = up()
    with rt.connect(url) as run:
        assert rt.Weights(run).latest(timeout=30).value == value
    assert all(command.process.poll() is None for command in second)
