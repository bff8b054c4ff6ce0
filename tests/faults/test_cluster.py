import numpy as np
import pytest

import rl_transport as rt
from tests.cluster import Cluster
from tests.payload.tools import MB, episode, number_in, numbers_in, states, store_and_stay
from tests.support import eventually


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


def counts(server, pattern):
    return [len(keys) for keys in server.keys(pattern)]


def test_records_share_a_shard_and_chunks_spread_over_all(server, join, run_name):
    run = join()
    publisher = rt.RolloutPublisher(run, 0, 1, via="redis")
    fetcher = rt.TrainerFetcher(join(server.nodes[2].url))
    for number in range(10):
        publisher.store(episode(number, 5 * MB))
    assert all(counts(server, f"rlt:{run_name}:chunk:*"))
    assert counts(server, f"rlt:{{{run_name}}}*").count(0) == 2

    with fetcher.fetch(range(10), timeout=30) as batch:
        assert numbers_in(batch) == list(range(10))
    assert counts(server, f"rlt:{run_name}:chunk:*") == [0, 0, 0]
    publisher.store(episode(0, 5 * MB))
    run.delete()
    assert counts(server, f"*{run_name}*") == [0, 0, 0]


@pytest.mark.parametrize("name", ["", "{", "}{a}", "a b*"])
def test_requests_and_weights_work_under_any_name(server, join, background, name):
    trainer, worker = join(run=name), join(run=name)
    publisher = rt.RolloutPublisher(worker, 0, 1, name=name, agent=name, via="redis")
    fetch = background(rt.TrainerFetcher(trainer, name=name).fetch, [0], timeout=30)
    weights = rt.Weights(trainer, name, via="redis", keep=1)
    for version in range(3):
        weights.publish(episode(version))
    for number in publisher.requests(timeout=30):
        publisher.store(rt.Weights(worker, name).latest(timeout=30).value, number=number)
        break
    assert number_in(fetch.result().values[0]) == 2


def test_a_death_is_seen_and_committed_chunks_are_kept(server, join, spawn, run_name):
    run = join(heartbeat_timeout=5)
    writer = spawn(store_and_stay, server.url, run_name, "redis", 6, 1.0)
    writer.receive()
    writer.kill()
    eventually(lambda: "dead" in states(run))
    assert numbers_in(rt.TrainerFetcher(run).fetch(range(6), timeout=20)) == list(range(6))


@pytest.mark.parametrize("moved", ["rlt:{%s}:run", "rlt:%s:chunk:*"], ids=["records", "chunk"])
def test_nothing_is_lost_while_a_slot_moves(server, join, background, run_name, moved):
    run = join()
    publisher, fetcher = rt.RolloutPublisher(run, 0, 1, via="redis"), rt.TrainerFetcher(run)
    publisher.store(episode(0))
    (key,) = (key for keys in server.keys(moved % run_name) for key in keys)
    pending = []

    def halfway():
        pending.append(background(publisher.store, episode(1)))
        pending.append(background(fetcher.fetch, [0, 1], timeout=30))
        eventually(
            lambda: any(
                {"errorstat_ASK", "errorstat_TRYAGAIN"} & node.client.info("errorstats").keys()
                for node in server.nodes
            )
        )

    for node in server.nodes:
        node.client.config_resetstat()
    server.move_slot(key, halfway)
    assert pending[0].result() == 1
    with pending[1].result() as batch:
        assert numbers_in(batch) == [0, 1]
    assert fetcher.stats()["dropped"] == 0
    assert counts(server, f"rlt:{run_name}:chunk:*") == [0, 0, 0]


def test_scans_follow_a_shard_to_its_new_master(tmp_path):
    with Cluster(tmp_path, "--repl-diskless-sync-delay", 0) as cluster:
        run, observer = rt.connect(cluster.url, "scanned"), rt.Observer(cluster.url, timeout=20)
        rt.RolloutPublisher(run, 0, 1, via="redis").store(episode(0, 20 * MB))
        master = next(node for node in cluster.nodes if not node.client.keys("rlt:{scanned}*"))
        replica = cluster.add_replica(master)
        # Enough keys for several pages, so that the master can die in the middle of a scan.
        tag = master.client.randomkey().decode()
        keys = {f"many:{{{tag}}}:{number}".encode() for number in range(5000)}
        master.client.mset(dict.fromkeys(keys, ""))
        eventually(lambda: replica.client.dbsize() == master.client.dbsize())
        with run, observer:
            pages = observer._server.scan(b"many:*")
            found = set(next(pages))
            assert found < keys
            cluster.fail_over(master, replica)
            assert found.union(*pages) == keys
            assert observer.runs() == ["scanned"]
            assert replica.client.keys("rlt:*")
            run.delete()
        assert counts(cluster, "rlt:*") == [0, 0, 0]


def test_the_pieces_of_weights_spread_over_all_shards(server, join, run_name):
    trainer, reader = rt.Weights(join(), via="redis", keep=1, delta=True), rt.Weights(join())
    weights = {"w": np.arange(5 * MB)}
    for _ in range(2):
        weights["w"][::1000] += 1
        trainer.publish(weights)
        assert np.array_equal(reader.poll().value["w"], weights["w"])
        assert all(counts(server, f"rlt:{run_name}:chunk:*"))
    trainer.publish(None)
    eventually(lambda: not any(counts(server, f"rlt:{run_name}:chunk:*")))
