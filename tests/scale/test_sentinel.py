"""Every object behind Sentinel, through real failovers."""

import pytest

import rl_transport as rt
from tests.payload.tools import episode, numbers_in
from tests.scale.servers import SERVICE, Replicated, tls_options
from tests.scale.traffic import KINDS, Traffic, exercise, leftovers
from tests.support import eventually, free_port


@pytest.fixture
def group(start_redis, start_sentinel):
    return Replicated(start_redis, start_sentinel)


def waiting_for_replicas(master):
    return sum(c["cmd"] == "wait" and "b" in c["flags"] for c in master.client.client_list())


def test_nothing_confirmed_is_lost_when_the_master_dies_ahead_of_its_replicas(group, join, shm):
    writing, reading = (join(group.url, confirm_replicas=1) for _ in range(2))
    with Traffic(writing, reading) as traffic:
        traffic.advance()
        group.stop_replication()
        eventually(lambda: waiting_for_replicas(group.master) >= len(KINDS) - 1)  # all but Envs
        group.kill_master()
        traffic.advance()
    traffic.check()
    traffic.close()
    assert leftovers(writing, reading, [group.promoted()], shm) == []


def test_a_write_whose_chunks_died_with_the_master_sends_them_again(group, join, background):
    queue = rt.Queue(join(group.url, confirm_replicas=1), "queue")
    queue.put(episode(0))
    group.stop_replication()
    put = background(queue.put, episode(1))
    eventually(lambda: group.master.client.info("clients")["blocked_clients"])
    group.kill_master()
    put.result()
    assert numbers_in(queue.get(2, timeout=10)) == [0, 1]


def test_members_follow_a_planned_failover_while_the_old_master_lives(group, join, wake_up):
    writing, reading = (join(group.url, confirm_replicas=1) for _ in range(2))

    def fail_over():
        eventually(lambda: group.master.client.pubsub_shardchannels())
        group.master.client.execute_command("WAIT", 2, 20_000)
        group.sentinel.ask("FAILOVER", SERVICE)
        eventually(group.promoted().client.pubsub_shardchannels, 40)

    wake_up(writing, reading, fail_over)


def test_sentinels_and_master_have_logins_of_their_own(start_redis, start_sentinel, join):
    master = start_redis(password="for data")
    sentinel = start_sentinel(master.port, password="for-sentinel", master_password="'for data'")
    url = f"redis+sentinel://:for%20data@127.0.0.1:{sentinel.port}/{SERVICE}/3"
    join(f"{url}?sentinel_password=for-sentinel")
    assert list(master.client.info("keyspace")) == ["db3"]
    for query in ("", "?sentinel_password=wrong"):
        with pytest.raises(rt.Unavailable, match=r"authentication failed.*sentinel_password"):
            join(url + query)


@pytest.fixture
def plain(start_redis, start_sentinel):
    master = start_redis()
    return master, start_sentinel(master.port)


def test_a_sentinel_that_knows_nothing_is_passed_over(plain, start_sentinel, join):
    master, sentinel = plain
    ignorant = start_sentinel(master.port)
    ignorant.ask("REMOVE", SERVICE)
    join(f"redis+sentinel://127.0.0.1:{ignorant.port},127.0.0.1:{sentinel.port}/{SERVICE}")
    assert master.client.dbsize() > 0


def test_mistakes_are_named(plain, join):
    master, sentinel = plain
    with pytest.raises(rt.Unavailable, match="names no master for 'typo'"):
        join(f"redis+sentinel://127.0.0.1:{sentinel.port}/typo")
    with pytest.raises(rt.Unavailable, match="is a Sentinel; use redis"):
        join(sentinel.url)
    with pytest.raises(rt.Unavailable, match="is not a Sentinel"):
        join(f"redis+sentinel://127.0.0.1:{master.port}/{SERVICE}")


def test_a_replica_is_never_taken_for_the_master(plain, join):
    master, sentinel = plain
    master.client.replicaof("127.0.0.1", free_port())
    with pytest.raises(rt.Unavailable, match="is a replica"):
        join(f"redis+sentinel://127.0.0.1:{sentinel.port}/{SERVICE}", reconnect_timeout=0.2)


def test_every_object_works_with_tls_to_sentinel_and_master(
    start_redis, start_sentinel, certificate, join, shm
):
    master_port, sentinel_port = free_port(), free_port()
    master = start_redis("--tls-port", master_port, *tls_options(*certificate))
    options = ("--tls-port", sentinel_port, "--tls-replication", "yes", *tls_options(*certificate))
    start_sentinel(master_port, *options)
    url = f"rediss+sentinel://127.0.0.1:{sentinel_port}/{SERVICE}?ssl_ca_certs={certificate[0]}"
    writing, reading = join(url), join(url)
    exercise(writing, reading)
    assert leftovers(writing, reading, [master], shm) == []
