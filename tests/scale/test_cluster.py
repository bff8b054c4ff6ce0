"""Every object on three real shards."""

import pytest

import rl_transport as rt
from tests.cluster import Cluster
from tests.payload.tools import episode
from tests.scale.traffic import Traffic, exercise, leftovers
from tests.support import eventually


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def server(cluster):
    for node in cluster.nodes:
        node.client.flushall()
    return cluster


def redirects(server):
    errors = [node.client.info("errorstats") for node in server.nodes]
    names = ("errorstat_ASK", "errorstat_TRYAGAIN")
    return sum(each[name]["count"] for each in errors for name in names if name in each)


def test_every_object_works_whichever_node_the_url_names(server, join, wake_up, shm):
    writing, reading = join(server.nodes[1].url), join(server.nodes[2].url)
    wake_up(writing, reading)
    exercise(writing, reading)
    assert leftovers(writing, reading, server.nodes, shm) == []


def test_chunks_spread_evenly(server, join):
    queue = rt.Queue(join(), "queue")
    for number in range(900):
        queue.put(episode(number, 20_000))
    counts = [len(keys) for keys in server.keys("rlt:*:chunk:*")]
    assert sum(counts) == 900
    assert all(210 < count < 390 for count in counts)  # six standard deviations of a fair draw


def test_the_slot_of_the_run_moves_during_traffic(server, join, run_name, shm):
    writing, reading = join(), join()
    key = f"rlt:{{{run_name}}}:run".encode()

    def until_a_call_meets_the_move():
        before = redirects(server)
        eventually(lambda: redirects(server) > before)

    with Traffic(writing, reading) as traffic:
        for _ in range(2):
            traffic.advance()
            before = server.holder(key)
            server.move_slot(key, until_a_call_meets_the_move)
            assert server.holder(key) is not before
        traffic.advance()
    traffic.check()
    traffic.close()
    assert leftovers(writing, reading, server.nodes, shm) == []


def test_the_slots_of_chunks_move_during_traffic(server, join, shm):
    writing, reading = join(), join()
    source, target = server.nodes[:2]
    if server.keys("rlt:{*}:run")[0]:
        source = server.nodes[2]
    source_id, target_id = (n.client.execute_command("CLUSTER", "MYID") for n in (source, target))
    ranges = source.client.execute_command("CLUSTER", "SLOTS")
    owned = [s for a, b, owner, *_ in ranges if owner[1] == source.port for s in range(a, b + 1)]
    # So many at once that chunks are written, read and deleted in slots that are on their way.
    slots = owned[:1500]

    def set_slots(node, *state):
        with node.client.pipeline(transaction=False) as commands:
            for slot in slots:
                commands.execute_command("CLUSTER", "SETSLOT", slot, *state)
            commands.execute()

    def migrate():
        with source.client.pipeline(transaction=False) as commands:
            for slot in slots:
                commands.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 100)
            keys = [key for page in commands.execute() for key in page]
        for key in keys:
            source.client.migrate("127.0.0.1", target.port, [key], 0, 10_000)
        return len(keys)

    kept = rt.Queue(reading, "kept")
    for number in range(200):  # one by one, since a few bundles might miss all those slots
        kept.put(episode(number, 20_000))
    with Traffic(writing, reading) as traffic:
        traffic.advance()
        before = redirects(server)
        set_slots(target, "IMPORTING", source_id)
        set_slots(source, "MIGRATING", target_id)
        assert migrate() > 0
        eventually(lambda: redirects(server) > before + 10, 60)
        for node in dict.fromkeys([target, source, *server.nodes]):
            set_slots(node, "NODE", target_id)
        traffic.advance()
    traffic.check()
    assert [value[-1] for value in kept.get(200, timeout=60).values] == list(range(200))
    traffic.close()
    assert leftovers(writing, reading, server.nodes, shm) == []


def test_wake_ups_follow_the_run_to_another_shard(server, join, run_name, wake_up):
    key = f"rlt:{{{run_name}}}:run".encode()

    def move():
        eventually(lambda: server.holder(key).client.pubsub_shardchannels())
        server.move_slot(key)
        eventually(lambda: server.holder(key).client.pubsub_shardchannels())

    wake_up(join(), join(), move)
