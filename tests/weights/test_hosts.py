"""The readers of a host share one download, whatever becomes of the one who is downloading."""

import errno
import os
import signal
import tempfile

import numpy as np
import pytest
from click.testing import CliRunner

import rl_transport as rt
from rl_transport._objects.weights import downloading
from rl_transport._objects.weights.cutting import PIECE_BYTES as REAL_PIECE
from rl_transport._payload import segment
from rl_transport._tools.cli import main
from tests.support import eventually
from tests.weights.models import (
    PATIENCE,
    PIECE,
    bits_of,
    bytes_out,
    host_files,
    like,
    model,
    shared_bytes,
    size_of,
    step,
)

pytestmark = pytest.mark.usefixtures("small_pieces")


@pytest.fixture
def server(start_redis):
    """One of its own, so that all its traffic is this test's."""
    return start_redis()


@pytest.fixture
def far(shm):
    """The shared memory of a second host."""
    return shm / tempfile.mkdtemp(dir=shm)


def serve_reads(pipe, url, name):
    load = downloading.Downloader.load

    def halting_load(self, record, wait, how):
        loaded = load(self, record, wait, how)
        if how.allocate is not downloading.Reading().allocate:  # not the manifest
            os.write(pipe.fileno(), b"\0\0\0\0")  # an empty message, whole from any thread
            os.kill(os.getpid(), signal.SIGSTOP)
        return loaded

    with rt.connect(url, name) as run:
        weights = rt.Weights(run)
        pipe.send("ready")
        while (order := pipe.recv()) != "close":
            downloading.Downloader.load = halting_load if order == "halt" else load
            item = weights.latest(min_version=(weights.version or 0) + 1, timeout=PATIENCE)
            pipe.send((item.via, bits_of(item.value)))


@pytest.fixture
def far_readers(server, run_name, spawn, far):
    def start(count):
        where = {"RL_TRANSPORT_SHM_DIR": str(far)}
        readers = [spawn(serve_reads, server.url, run_name, **where) for _ in range(count)]
        assert [reader.receive() for reader in readers] == ["ready"] * count
        return readers

    return start


def read_all(readers):
    for reader in readers:
        reader.send("read")
    return [reader.receive() for reader in readers]


def test_four_readers_cost_one_download_and_leave_nothing(server, trainer, far_readers, far):
    readers, weights = far_readers(4), model(layers=24)
    for _ in range(3):
        before = bytes_out(server)
        trainer.publish(step(weights))
        assert read_all(readers) == [("redis", bits_of(weights))] * 4
        assert bytes_out(server) - before < 1.1 * size_of(weights)
        assert shared_bytes(far) < 1.1 * size_of(weights)
    for reader in readers:
        reader.send("close")
    assert [reader.join() for reader in readers] == [0] * 4
    assert not list(far.iterdir())


@pytest.mark.parametrize("fate", ["killed", "paused"])
@pytest.mark.parametrize("is_patching", [False, True])
def test_another_reader_carries_on(join, far_readers, far, fate, is_patching):
    trainer, weights = rt.Weights(join(), delta=True), model()
    first, second = far_readers(2)
    if is_patching:
        trainer.publish(weights)
        read_all([first, second])
    trainer.publish(step(weights))
    first.send("halt")
    assert first.pipe.poll(PATIENCE)
    second.send("read")
    if fate == "killed":
        first.kill()
    assert second.receive() == ("redis", bits_of(weights))
    first.kill()
    eventually(lambda: shared_bytes(far) < 1.1 * size_of(weights))


def test_local_readers_keep_shared_memory_when_a_remote_one_joins(server, join, far_readers):
    trainer, near = rt.Weights(join(), delta=True), rt.Weights(join())
    trainer.publish(weights := model(layers=24))
    readers = far_readers(1)
    for _ in range(4):  # the first version is moved for the newcomer; the others are sent to it
        assert read_all(readers) == [("redis", bits_of(weights))]
        before = bytes_out(server)
        item = near.poll(into=like(weights))
        assert (item.via, bits_of(item.value)) == ("shm", bits_of(weights))
        assert bytes_out(server) - before < size_of(weights) / 200
        trainer.publish(step(weights))


def test_prefetch_leaves_the_read_nothing_to_download(server, join, worker):
    trainer, weights = rt.Weights(join(), via="redis"), model(layers=24)
    with pytest.raises(rt.Timeout):
        worker.prefetch(timeout=0.05)
    trainer.publish(weights, version=7)
    with rt.Weights(join()) as sidecar:
        assert (sidecar.prefetch(min_version=7), sidecar.version) == (7, None)
    before = bytes_out(server)
    assert bits_of(worker.poll().value) == bits_of(weights)
    assert bytes_out(server) - before < size_of(weights) / 100


def test_self_play_downloads_an_opponent_once(server, join, worker):
    trainer, weights = rt.Weights(join(), via="redis", delta=True), model(layers=24)
    trainer.retain(trainer.publish(weights))
    opponent = bits_of(worker.poll().value)
    before = bytes_out(server)
    for _ in range(4):
        trainer.publish(step(weights))
        assert bits_of(worker.poll().value) == bits_of(weights)
        assert bits_of(worker.get(1).value) == opponent
    assert bytes_out(server) - before < size_of(weights) / 10


@pytest.mark.parametrize("room", [0, 0.5])
def test_without_room_each_reads_for_itself(server, join, shm, monkeypatch, caplog, room):
    weights, reserve = model(layers=24), segment.reserve

    def scarce(descriptor, start, size):
        if shared_bytes(shm) + size > room * size_of(weights):
            raise OSError(errno.ENOSPC, "No space left on device")
        reserve(descriptor, start, size)

    monkeypatch.setattr(segment, "reserve", scarce)
    trainer, reader = rt.Weights(join(), via="redis", delta=True), rt.Weights(join())
    for _ in range(3):
        before = bytes_out(server)
        trainer.publish(step(weights))
        assert bits_of(reader.poll(into=like(weights)).value) == bits_of(weights)
    assert bytes_out(server) - before < size_of(weights) / 30
    with reader.open() as version:
        assert bits_of(dict(version.tensors())) == bits_of(weights)
    assert reader.prefetch() == 3
    (warning,) = caplog.messages
    assert "raise shm_size" in warning


def test_a_trainer_without_room_sends_through_redis(join, worker, monkeypatch):
    def full(descriptor, start, size):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(segment, "reserve", full)
    rt.Weights(join()).publish(model())
    item = worker.poll()
    assert (item.via, bits_of(item.value)) == ("redis", bits_of(model()))
    with pytest.raises(rt.Full, match="shm_size"):
        rt.Weights(join(), via="shm").publish(model())


def test_status_shows_sizes_costs_and_hosts(server, run_name, join, far_readers, far):
    run, weights = join(), model()
    trainer, readers = rt.Weights(run, delta=True), far_readers(2)
    trainer.retain(trainer.publish(weights))
    read_all(readers)
    trainer.publish(step(weights))
    first, second = run.status()["objects"][0]["versions"]
    size = pytest.approx(size_of(weights), rel=0.01)
    host = [os.uname().nodename]
    assert first == {"version": 1, "bytes": size, "cost": size, "retained": True, "hosts": host}
    assert (second["bytes"], second["hosts"]) == (size, [])
    assert 0 < second["cost"] < size_of(weights) / 60
    output = CliRunner().invoke(main, ["status", "--url", server.url, "--run", run_name]).output
    assert any("v1" in line and "retained, on" in line for line in output.splitlines()), output
    assert len(host_files(far)) >= 6


def private_megabytes():
    with open("/proc/self/status") as status:
        return int(status.read().partition("RssAnon:")[2].split()[0]) / 1024


def read_in_bounded_memory(pipe, url, name):
    with rt.connect(url, name) as run:
        weights, target = rt.Weights(run), {"embedding": np.ones((40_000, 1001), np.float32)}
        before = private_megabytes()
        with weights.open() as version:
            ((_, tensor),) = version.tensors()
            streamed = tensor[::1000, -1].sum(), tensor.max(), private_megabytes() - before
        weights.latest(into=target)
        pipe.send((*streamed, target["embedding"][-1, 0], private_megabytes() - before))


def test_a_tensor_of_real_pieces_needs_no_private_copy(server, run_name, join, spawn, piece_bytes):
    piece_bytes(REAL_PIECE)
    embedding = np.arange(40_000, dtype=np.float32)[:, None].repeat(1001, 1)
    rt.Weights(join(), via="redis").publish({"embedding": embedding})
    reader = spawn(read_in_bounded_memory, server.url, run_name, remote=True)
    total, largest, streaming, last, filling = reader.receive()
    assert (total, largest, last) == (780_000, 39_999, 39_999)
    assert max(streaming, filling) < 20 < embedding.nbytes / 2**20


@pytest.mark.parametrize("size", [20_000, PIECE], ids=["one record", "pieces"])
def test_a_retained_version_outlasts_its_host(join, far_readers, monkeypatch, size):
    monkeypatch.setattr("rl_transport._objects.weights.publishing._LARGE_BYTES", PIECE)
    with join() as run:
        near, trainer = rt.Weights(run), rt.Weights(run)
        trainer.publish(weights := model(size=size))
        assert near.poll().via == "shm"
        trainer.retain(1)
    assert read_all(far_readers(1)) == [("redis", bits_of(weights))]


def test_an_older_version_is_downloaded_once_too(server, join, shm):
    trainer, weights = rt.Weights(join(), via="redis", delta=True), model(layers=24)
    readers = [rt.Weights(join()) for _ in range(3)]
    for version in range(1, 7):
        before, earlier = bytes_out(server), bits_of(weights)
        trainer.publish(step(weights))
        for reader in readers if version > 1 else ():
            assert bits_of(reader.poll().value) == bits_of(weights)
            assert bits_of(reader.get(version - 1).value) == earlier
        assert version < 3 or bytes_out(server) - before < size_of(weights) / 20
        assert shared_bytes(shm) < 2.1 * size_of(weights)


def test_a_middling_version_is_one_record_only_while_all_readers_are_here(
    join, worker, far_readers, far, monkeypatch
):
    monkeypatch.setattr("rl_transport._objects.weights.publishing._LARGE_BYTES", PIECE)
    trainer = rt.Weights(join())
    worker.poll()
    trainer.publish(weights := model(layers=2))
    assert PIECE < size_of(weights) < 6 * PIECE and worker.poll().via == "shm"
    readers = far_readers(1)
    assert read_all(readers) == [("redis", bits_of(weights))]
    assert not host_files(far)

    trainer.publish(step(weights, share=1))
    assert read_all(readers) == [("redis", bits_of(weights))]
    assert host_files(far)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_download_survives_the_sweeping_of_its_files(join, worker, monkeypatch, is_streamed):
    """That happens to a reader that is taken for dead in the middle of it."""
    keep = downloading.HostStore.keep

    def keep_too_late(self, new, checksum):
        os.unlink(new.path)
        return keep(self, new, checksum)

    monkeypatch.setattr(downloading.HostStore, "keep", keep_too_late)
    trainer, weights = rt.Weights(join(), via="redis", delta=True), model()
    for _ in range(3):
        trainer.publish(step(weights))
        with worker.open() as version:
            found = dict(version.tensors()) if is_streamed else worker.latest().value
        assert bits_of(found) == bits_of(weights)
