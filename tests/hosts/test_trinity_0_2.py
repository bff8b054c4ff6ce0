"""Trinity-RFT 0.2's own wrappers, readers and writers."""

import asyncio
import contextlib
import sqlite3
import sys
from types import SimpleNamespace

import pytest
import ray
from trinity.buffer import get_buffer_reader, get_buffer_writer, ray_wrapper
from trinity.buffer.schema.sql_schema import ExperienceModel
from trinity.common.config import BufferConfig, StorageConfig
from trinity.common.constants import ReadStrategy, StorageType

from rl_transport.compat import trinity as adapter
from tests.hosts.trinity_support import contents, group, lines, random_calls, tasks

REAL = {name: getattr(ray_wrapper, name) for name in ("QueueWrapper", "DBWrapper", "FileWrapper")}


@pytest.fixture(autouse=True)
def installed(ray_cluster, server, run_name):
    adapter.install(server.url, run_name)


@pytest.fixture(autouse=True)
def stand_in_algorithms(monkeypatch):
    """The real SQL wrapper looks its schema up in this registry, whose module needs verl."""
    stand_in = SimpleNamespace(ALGORITHM_TYPE={"ppo": SimpleNamespace(schema=ExperienceModel)})
    monkeypatch.setitem(sys.modules, "trinity.algorithm.algorithm", stand_in)


@pytest.fixture
def config(tmp_path):
    return BufferConfig(train_batch_size=4, cache_dir=str(tmp_path))


def storage(kind, name="experiences", **fields):
    return StorageConfig(name, kind, algorithm_type="ppo", max_read_timeout=30, **fields)


@contextlib.contextmanager
def real_wrappers():
    """The real queue makes its mirror through a writer that `install` has switched."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trinity.buffer.writer.file_writer.FileWrapper", REAL["FileWrapper"])
        yield


@pytest.mark.parametrize("priority", [False, True])
def test_random_calls_have_the_results_and_the_mirror_of_the_real_queue(config, tmp_path, priority):
    paths = [tmp_path / "real.jsonl", tmp_path / "ours.jsonl"]
    theirs, own = (
        storage(StorageType.QUEUE, path=str(path), use_priority_queue=priority) for path in paths
    )
    config.train_batch_size = 100  # the real one miscounts a full priority queue

    async def scenario():
        with real_wrappers():
            real = REAL["QueueWrapper"](theirs, config)
        ours = adapter.QueueWrapper(own, config)
        assert await ours.acquire() == await real.acquire()
        stored = 0
        for name, *arguments in random_calls(seed=2):
            if name == "put":
                await real.put_batch(group(*arguments))
                await ours.put_batch(group(*arguments))
                stored += arguments[1]
            elif stored >= (size := arguments[0]):
                expected = await real.get_batch(size, 30)
                assert contents(await ours.get_batch(size, 30)) == contents(expected)
                stored -= size
            assert priority or ours.length() == real.length()
        assert await ours.release() == await real.release()
        for wrapper in (real, ours):
            with pytest.raises(StopAsyncIteration):
                await wrapper.get_batch(stored + 1, 30)

    asyncio.run(scenario())
    assert lines(paths[1]) == lines(paths[0]) != []


def test_the_real_reader_and_writer_work_with_and_without_a_loop(config):
    writer = get_buffer_writer(storage(StorageType.QUEUE), config)
    reader = get_buffer_reader(storage(StorageType.QUEUE), config)
    writer.write(group(0, 5))
    assert ray.get(reader.queue.length.remote()) == 1
    assert tasks(reader.read()) == [0] * 4

    async def scenario():
        assert await writer.acquire() == 1
        reading = asyncio.create_task(reader.read_async())
        await asyncio.sleep(0)  # it waits now, and must leave the loop to the writes
        await writer.write_async(group(1, 2))
        writer.write(group(2, 2))
        assert tasks(await reading) == [0, 1, 1, 2]
        assert await writer.release() == 0
        with pytest.raises(StopAsyncIteration):
            await reader.read_async()

    asyncio.run(scenario())
    with pytest.raises(StopIteration):
        reader.read()


def test_sql_reads_and_rows_are_those_of_the_real_wrapper(config, tmp_path):
    def play(wrapper_class, name):
        path = tmp_path / f"{name}.db"
        wrapper = wrapper_class(storage(StorageType.SQL, name, path=f"sqlite:///{path}"), config)
        unscored = group(9)
        unscored[0].reward = None
        for experiences in (group(0, 3), unscored, group(1, 4)):
            wrapper.write(experiences)
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
            database.execute(f"UPDATE {name} SET priority = id % 3")
            orders = [None, ReadStrategy.LRU, ReadStrategy.LFU, ReadStrategy.PRIORITY, None]
            reads = [contents(wrapper.read(3, order)) for order in orders]
            columns = "id, prompt, response, reward, consumed, priority"
            return reads, database.execute(f"SELECT {columns} FROM {name}").fetchall()

    assert play(adapter.DBWrapper, "ours") == play(REAL["DBWrapper"], "theirs")


def test_with_pickle_allowed_both_read_each_others_rows(config, server, run_name):
    adapter.install(server.url, run_name, allow_pickle=True)
    real = REAL["DBWrapper"](storage(StorageType.SQL, "both"), config)
    ours = adapter.DBWrapper(storage(StorageType.SQL, "both"), config)
    real.write(group(0))
    ours.write(group(1))
    assert tasks(ours.read(2)) == tasks(real.read(2)) == [1, 0]


def test_the_real_sql_reader_waits_for_the_real_writer(config):
    writer = get_buffer_writer(storage(StorageType.SQL), config)
    reader = get_buffer_reader(storage(StorageType.SQL), config)

    async def scenario():
        assert await writer.acquire() == 1
        reading = asyncio.create_task(reader.read_async())
        await asyncio.sleep(0)
        await writer.write_async(group(5, 4))
        assert tasks(await reading) == tasks(reader.read()) == [5] * 4
        assert await writer.release() == 0
        with pytest.raises(StopAsyncIteration):
            await reader.read_async()

    asyncio.run(scenario())


@pytest.mark.parametrize("wrap_in_ray", [False, True])
def test_the_real_file_writer_writes_the_same_bytes(config, tmp_path, wrap_in_ray):
    values = [*group(0, 2), group(1)[0].eid, {"plain": "välue"}]
    REAL["FileWrapper"](storage(StorageType.FILE, "real"), config).write(values)
    ours = storage(StorageType.FILE, "ours", wrap_in_ray=wrap_in_ray)
    get_buffer_writer(ours, config).write(values)
    assert (tmp_path / "ours.jsonl").read_bytes() == (tmp_path / "real.jsonl").read_bytes()
