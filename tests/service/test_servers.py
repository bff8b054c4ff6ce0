"""Services on each kind of Redis, and while that fails."""

import threading
import time

import numpy as np
import pytest

import rl_transport as rt
from tests.cluster import Cluster
from tests.proxy import Proxy
from tests.scale.conftest import start_sentinel
from tests.scale.servers import SERVICE, Replicated
from tests.scale.test_connections import confine
from tests.service.support import PATIENCE, serving
from tests.support import eventually

__all__ = ["start_sentinel"]


def pair(join, url, via="redis", **options):
    return [rt.Service(join(url, **options), "echo", via=via) for _ in range(2)]


def echoes(client):
    values = [np.full(size, size) for size in (1, 2, 10**4, 3)]
    found = [client.call(each, key=len(each) % 2 or None, timeout=PATIENCE) for each in values]
    return all(map(np.array_equal, values, (item.value for item in found)))


def test_a_user_confined_to_its_run_can_call_and_serve(start_redis, join):
    server = start_redis()
    client, host = pair(join, confine(server), run="ppo-17")
    with serving(host, lambda value: value):
        assert echoes(client)
    with pytest.raises(rt.Timeout):
        client.call(0, timeout=0.05)
    client.close()
    assert server.client.acl_log() == []


def test_a_full_redis_does_not_stop_calls_on_one_host(start_redis, join):
    server = start_redis()
    client, host = pair(join, server.url, "auto")
    with serving(host):
        assert echoes(client)
        server.client.config_set("maxmemory", 1)
        assert [client.call(n, key=n, timeout=PATIENCE).value for n in range(3)] == [0, 1, 2]
        assert host.stats()["consumed"] == 7
        server.client.config_set("maxmemory", 0)


def test_a_call_names_an_outage_and_nothing_spins_in_it(server, join):
    with Proxy(server.port) as proxy:
        client = rt.Service(join(proxy.url, reconnect_timeout=0.5), "echo", via="redis")
        with serving(rt.Service(join(), "echo")):
            assert echoes(client)
            proxy.go_down()
            with pytest.raises(rt.Unavailable, match="reach Redis"):
                client.call(0, timeout=PATIENCE)
            with pytest.raises(rt.TransportError, match="reach Redis"):
                client.call(0, timeout=0)
            (end,), rounds = client._ends._ends.values(), []
            do_upkeep = end._do_upkeep
            end._do_upkeep = lambda: (rounds.append(time.monotonic()), do_upkeep())
            eventually(lambda: end.note_news() or len(rounds) > 3)
            assert rounds[3] - rounds[0] > 0.25
            proxy.come_up()
            eventually(lambda: not end._server.is_away)
            assert echoes(client)
        client.close()


class Calling:
    """Keeps a call under way until the block ends, so that a failover meets one."""

    def __init__(self, client, background):
        self._rounds, self._stopped = 0, threading.Event()
        self._running = background(self._run, client)

    def _run(self, client):
        while not self._stopped.is_set():
            assert echoes(client)
            self._rounds += 1

    def advance(self):
        goal = self._rounds + 3
        eventually(lambda: self._rounds >= goal or self._running.done(), 2 * PATIENCE)

    def __enter__(self):
        self.advance()
        return self

    def __exit__(self, *_):
        self.advance()
        self._stopped.set()
        self._running.result(PATIENCE)


@pytest.mark.slow
def test_calls_follow_a_clusters_slot_and_its_failover(join, background, tmp_path, run_name):
    key = f"rlt:{{{run_name}}}:run".encode()
    with Cluster(tmp_path) as cluster:
        client, host = pair(join, cluster.url)
        with serving(host), Calling(client, background) as calling:
            cluster.move_slot(key)
            calling.advance()
            master = cluster.holder(key)
            cluster.fail_over(master, cluster.add_replica(master))
        for each in client, host:
            each._client.run.close()


@pytest.mark.slow
@pytest.mark.parametrize("is_planned", [False, True])
def test_calls_follow_sentinels_failover(start_redis, start_sentinel, join, background, is_planned):
    group = Replicated(start_redis, start_sentinel)
    client, host = pair(join, group.url, confirm_replicas=1)
    with serving(host), Calling(client, background):
        group.master.client.execute_command("WAIT", 2, 20_000)
        group.sentinel.ask("FAILOVER", SERVICE) if is_planned else group.kill_master()
        promoted = group.promoted().client
        eventually(lambda: "cmdstat_blmpop" in promoted.info("commandstats"), 2 * PATIENCE)
