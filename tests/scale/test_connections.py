"""Every object over TLS, over a Unix socket, and as a confined user."""

import re
import tempfile
from pathlib import Path

import pytest

import rl_transport as rt
from tests.cluster import Cluster
from tests.scale.servers import make_certificate, tls_options
from tests.scale.traffic import exercise, leftovers
from tests.support import eventually, free_port

GUIDE = Path(__file__).parents[2] / "docs" / "scaling.md"


@pytest.fixture
def works(join, wake_up, shm):
    def check(url, servers, **options):
        writing, reading = join(url, **options), join(url, **options)
        wake_up(writing, reading)
        exercise(writing, reading)
        assert reading.status()["members"]
        assert leftovers(writing, reading, servers, shm) == []

    return check


@pytest.fixture
def start_tls(start_redis, certificate):
    def start(client_authority=None):
        port = free_port()
        server = start_redis("--tls-port", port, *tls_options(*certificate, client_authority))
        return server, f"rediss://127.0.0.1:{port}"

    return start


def test_every_object_works_over_tls(start_tls, certificate, works):
    server, url = start_tls()
    works(f"{url}?ssl_ca_certs={certificate[0]}", [server])


def test_an_untrusted_certificate_is_refused(start_tls, certificate, join, tmp_path):
    server, url = start_tls()
    stranger, _ = make_certificate(tmp_path, "stranger")
    misnamed = f"{url.replace('127.0.0.1', 'localhost')}?ssl_ca_certs={certificate[0]}"
    for refused in (url, f"{url}?ssl_ca_certs={stranger}", misnamed):
        with pytest.raises(rt.Unavailable, match=r"the certificate of \S+ is not trusted"):
            join(refused)
    assert server.client.dbsize() == 0
    for allowed in (f"{misnamed}&ssl_check_hostname=false", f"{url}?ssl_cert_reqs=none"):
        assert join(allowed).status()["members"]


def test_a_server_may_demand_a_client_certificate(start_tls, certificate, join, tmp_path):
    own, key = make_certificate(tmp_path, "client")
    url = f"{start_tls(client_authority=own)[1]}?ssl_ca_certs={certificate[0]}"
    assert join(f"{url}&ssl_certfile={own}&ssl_keyfile={key}").status()["members"]
    with pytest.raises(rt.Unavailable, match="ssl_certfile"):
        join(url, reconnect_timeout=0.2)


def test_mistakes_about_tls_are_named(start_tls, certificate, join, tmp_path):
    server, url = start_tls()
    with pytest.raises(ValueError, match="ssl_ca_certs names no file"):
        join(f"{url}?ssl_ca_certs={tmp_path}/missing.pem")
    with pytest.raises(ValueError, match="ssl_cert_reqs must be"):
        join(f"{url}?ssl_cert_reqs=perhaps")
    with pytest.raises(rt.Unavailable, match="rediss://"):
        join(url.replace("rediss", "redis"), reconnect_timeout=0.2)
    with pytest.raises(rt.Unavailable, match="speaks no TLS"):
        join(server.url.replace("redis", "rediss"), reconnect_timeout=0.2)


def test_every_object_works_over_a_unix_socket(start_redis, works):
    with tempfile.TemporaryDirectory() as directory:  # tmp_path may be too long for a socket
        server = start_redis("--unixsocket", f"{directory}/redis.sock", password="secret")
        works(f"unix://{directory}/redis.sock?password=secret", [server])


def confine(server):
    """Adds the user that the guide shows. Returns its URL."""
    rule = re.search(r"ACL SETUSER[^`]+", GUIDE.read_text())[0]
    server.client.execute_command(*rule.split())
    return server.url.replace("//", "//ppo:secret@")


@pytest.mark.parametrize("sharded", [False, True], ids=["one server", "cluster"])
def test_every_object_works_for_a_user_confined_to_its_run(start_redis, works, tmp_path, sharded):
    def check(servers):
        urls = [confine(server) for server in servers]
        works(urls[0], servers, run="ppo-17")
        assert [entry for server in servers for entry in server.client.acl_log()] == []

    if sharded:
        with Cluster(tmp_path) as cluster:
            check(cluster.nodes)
    else:
        check([start_redis()])


def test_a_confined_user_cannot_join_another_run(start_redis, join):
    server = start_redis()
    url = confine(server)
    for name in ("other", "ppo-170", "ppo-17:chunk:"):
        with pytest.raises(rt.Unavailable, match=r"NOPERM.*key"):
            join(url, run=name)
    assert server.client.dbsize() == 0


def produce_and_wait(pipe, url):
    with rt.Queue(rt.connect(url, "ppo-17", heartbeat_timeout=1), "queue").producer():
        pipe.send(None)
        pipe.recv()


def test_a_confined_user_tells_a_paused_process_from_a_killed_one(start_redis, join, spawn):
    """Alone on its host, the process is known to be there only by its connection."""
    server = start_redis()
    url = confine(server)
    queue = rt.Queue(join(url, run="ppo-17"), "queue")
    worker = spawn(produce_and_wait, url, remote=True)
    worker.receive()

    def members_with(field):
        keys = server.client.keys("rlt:{ppo-17}:member:" + "?" * 20)
        return [value for key in keys if (value := server.client.hget(key, field))]

    eventually(lambda: len(server.client.pubsub_shardchannels("*:member:" + "?" * 20)) == 2)
    worker.pause()
    eventually(lambda: members_with("silent") or b"dead" in members_with("state"))
    with pytest.raises(rt.Timeout):
        queue.get(timeout=0)
    worker.kill()
    with pytest.raises(rt.WorkerFailed):
        queue.get(timeout=20)
    assert server.client.acl_log() == []
