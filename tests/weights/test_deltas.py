"""Versions that travel as their changed elements."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rl_transport as rt
from rl_transport._base.errors import Damaged
from rl_transport._objects.weights import patches
from tests.weights.models import (
    PIECE,
    bits_of,
    bytes_out,
    chunks,
    flip_a_bit,
    host_files,
    like,
    model,
    shared_bytes,
    size_of,
    step,
    stored_bytes,
)

pytestmark = pytest.mark.usefixtures("small_pieces")


@pytest.fixture
def trainer(join):
    return rt.Weights(join(), delta=True, via="redis")


def costs(run):
    return [each["cost"] for each in run.status()["objects"][0]["versions"]]


@settings(deadline=None, max_examples=150)
@given(
    st.sampled_from([1, 2, 4, 8]),
    st.sampled_from([1, 7, 1000, 2**20 + 5]),
    st.sampled_from([0, 1e-5, 0.1, 0.9]),
    st.integers(0, 2**32),
)
def test_a_patch_gives_the_very_same_bytes(width, size, share, seed):
    random = np.random.default_rng(seed)
    old = random.integers(256, size=size, dtype=np.uint8)
    new, at = old.copy(), random.integers(size, size=round(size * share))
    new[at] = random.integers(256, size=len(at))
    patches.apply_patch(patches.make_patch(old, new, width, 10 * size + 200), old)
    assert old.tobytes() == new.tobytes()


def test_a_damaged_patch_changes_nothing():
    old = np.zeros(1000, np.uint8)
    patch = bytearray(patches.make_patch(old, old + 1, 1, 1000))
    patch[-5] ^= 1
    with pytest.raises(Damaged):
        patches.apply_patch(patch, old)
    assert not old.any()


@pytest.mark.parametrize(
    "dtype",
    ["bfloat16", "float32", "float64", "float8_e4m3fn", "int8", "int64", "bool", "complex128"],
)
def test_any_dtype_is_bit_exact_and_small(join, trainer, worker, dtype):
    torch.manual_seed(0)
    raw = torch.randint(2 if dtype == "bool" else 256, (4 * PIECE,), dtype=torch.uint8)
    tensor = raw.view(getattr(torch, dtype))  # with NaNs of every kind
    for _ in range(3):
        raw.view(len(tensor), -1)[torch.rand(len(tensor)) < 0.01, 0] ^= 1
        trainer.publish({"w": tensor})
        assert torch.equal(worker.poll().value["w"].view(torch.uint8), raw)
    assert max(costs(join())) < len(raw) / 50


@pytest.mark.parametrize(("share", "saving"), [(0, 200), (0.01, 60), (0.03, 25)])
def test_a_reader_downloads_only_what_has_changed(start_redis, join, share, saving):
    server, weights = start_redis(), model(layers=24)
    trainer = rt.Weights(join(server.url), delta=True, via="redis")
    readers = [rt.Weights(join(server.url)) for _ in range(2)]
    for _ in range(3):
        before = bytes_out(server)
        trainer.publish(step(weights, share))
        for reader in readers:
            assert bits_of(reader.poll(into=like(weights)).value) == bits_of(weights)
    assert bytes_out(server) - before < size_of(weights) / saving


def test_a_small_policy_follows_the_stored_setting(join, worker, monkeypatch):
    monkeypatch.setattr("rl_transport._objects.weights.publishing._LARGE_BYTES", 2**24)
    run, weights = join(), model()
    trainer = rt.Weights(run, via="redis")
    worker.configure(delta=True)
    for _ in range(2):
        trainer.publish(step(weights))
    assert costs(run)[-1] < size_of(weights) / 50
    worker.configure(delta=False)
    trainer.publish(step(weights))
    assert costs(run)[-1] >= size_of(weights)
    assert bits_of(worker.poll().value) == bits_of(weights)
    with pytest.raises(TypeError, match="delta must be True or False"):
        rt.Weights(run, delta="false")


def test_a_piece_goes_whole_where_that_is_smaller(join, trainer, worker):
    for seed in range(3):
        trainer.publish(model(seed))
    assert max(costs(join())) < 1.01 * size_of(model())
    assert bits_of(worker.poll().value) == bits_of(model(2))


def test_names_and_shapes_may_change(trainer, worker):
    weights = model()
    for value in (weights, {"new": np.ones(7), **weights}, {"layer3": weights["layer3"][5:]}):
        trainer.publish(value)
        assert bits_of(worker.poll().value) == bits_of(value)


@pytest.mark.parametrize("keep", [1, 2])
@pytest.mark.parametrize("share", [0.01, 0.2, 1.0])
def test_a_long_run_stays_exact_and_bounded(server, run_name, join, shm, keep, share):
    weights, versions = model(layers=3), 200 if share == 0.01 else 30
    trainer, reader = rt.Weights(join(), delta=True, keep=keep, via="redis"), rt.Weights(join())
    target, size, random = like(weights), size_of(weights), np.random.default_rng(0)
    for version in range(1, versions + 1):
        if version == versions // 2:  # a restarted trainer has no copy to compare with
            trainer = rt.Weights(join(), via="redis")
        trainer.publish(step(weights, share))
        assert trainer.stats()["bytes"] <= (keep + 1) * size
        if random.random() < 0.6:
            assert bits_of(reader.poll(into=target).value) == bits_of(weights)
            step(target, 0.5)
            assert shared_bytes(shm) < 1.1 * size
        if version % 25 == 0:  # as on a host that joins late
            for path in host_files(shm):
                path.unlink()
    assert stored_bytes(server, run_name) <= trainer.stats()["bytes"]
    assert trainer.stats()["dropped"] == 0


def test_a_retained_version_outlasts_the_chain_that_it_began_in(trainer, worker):
    weights, kept = model(layers=2), {}
    for version in range(1, 41):
        trainer.publish(step(weights, 0.2))
        if version in (3, 20):
            trainer.retain(version)
            kept[version] = bits_of(weights)
        worker.poll()
    assert {version: bits_of(worker.get(version).value) for version in kept} == kept
    assert trainer.stats()["bytes"] < 5 * size_of(weights)
    for version in kept:
        trainer.release(version)
    assert trainer.stats()["bytes"] < 3 * size_of(weights)


def test_a_damaged_copy_on_the_host_is_replaced(trainer, worker, shm):
    weights = model()
    for changes in (0, 0, 0.01):  # it is read again as it is, and then patched
        trainer.publish(step(weights, changes))
        assert bits_of(worker.poll().value) == bits_of(weights)
        flip_a_bit(host_files(shm)[0])
    assert worker.stats()["dropped"] == 0


@pytest.mark.parametrize("harm", ["damaged", "lost"])
def test_the_trainer_starts_afresh_after_a_base_has_failed(server, run_name, trainer, worker, harm):
    weights = model()
    trainer.publish(weights)
    key = chunks(server, run_name)[0]
    server.client.setrange(key, 9000, b"wrong") if harm == "damaged" else server.client.delete(key)
    trainer.publish(step(weights))
    with pytest.raises(rt.CodecError if harm == "damaged" else rt.Timeout):
        worker.latest(timeout=0.5)
    trainer.publish(step(weights))
    assert bits_of(worker.latest().value) == bits_of(weights)


def test_two_trainers_may_take_turns(join, trainer, worker):
    trainers, models = (trainer, rt.Weights(join(), via="redis")), (model(0), model(1))
    for turn in (0, 1, 0, 1, 1, 1, 0):  # the third in a row pushes out the other's base
        trainers[turn].publish(step(models[turn]))
        assert bits_of(worker.poll().value) == bits_of(models[turn])
