"""A reader's lag is the number of publications since the one that it runs."""

import numpy as np
import pytest
import redis

import rl_transport as rt

WEIGHTS = {"w": np.zeros(1)}


@pytest.fixture
def run(join):
    return join(role="worker")


@pytest.fixture
def worker(run):
    return rt.Weights(run)


def standing(run):
    """The worker's version and its lag."""
    status = run.status()
    (member,) = (each for each in status["members"] if each["role"] == "worker")
    assert rt.flat_stats(status)["weights/policy/max_lag"] == member["lag"]["policy"]
    return member["weights"]["policy"], member["lag"]["policy"]


def publish(trainer, *labels):
    for label in labels:
        trainer.publish(WEIGHTS, version=label)


@pytest.mark.parametrize("labels", [[1000, 2000, 3000], [25], [40, 40]])
@pytest.mark.parametrize("in_pieces", [False, True])
def test_labels_may_jump_go_back_or_repeat(run, trainer, worker, labels, in_pieces, piece_bytes):
    if in_pieces:
        piece_bytes(16)
    publish(trainer, 40)
    worker.poll()
    publish(trainer, *labels)
    assert standing(run) == (40, len(labels))
    worker.poll()
    assert standing(run) == (labels[-1], 0)


@pytest.mark.parametrize("keeper", ["keep", "retain", "open"])
def test_a_reader_of_an_old_version_lacks_also_those_that_are_gone(run, trainer, worker, keeper):
    trainer.configure(keep=9 if keeper == "keep" else 2)
    publish(trainer, 10, 20)
    if keeper == "retain":
        trainer.retain(20)
    opened = trainer.open(20) if keeper == "open" else None
    publish(trainer, 30, 40, 50, 60, 70)
    worker.get(20)
    assert standing(run) == (20, 5)
    if opened:
        opened.close()


def test_reading_an_old_version_on_the_side_changes_nothing(run, trainer, worker):
    policy, opponent = {"w": np.zeros(1)}, {"w": np.zeros(1)}
    publish(trainer, 1)
    trainer.retain(1)
    publish(trainer, 2, 3, 4)
    worker.poll(into=policy)
    publish(trainer, 5)
    for handle in (rt.Weights(run), worker):
        handle.get(1, into=opponent)
        with handle.open(1) as version:
            list(version.tensors())
        assert standing(run) == (4, 1)
    worker.get(1, into=policy)
    assert standing(run) == (1, 4)


def stream(worker, version):
    with worker.open(version) as opened:
        list(opened.tensors())


@pytest.mark.parametrize("way", ["into", "open", "get"])
def test_a_worker_that_goes_back_shows_the_old_version(run, trainer, worker, way):
    publish(trainer, 1)
    trainer.retain(1)
    publish(trainer, 2, 3, 4)
    array, items = np.zeros(1), []  # the items keep each dict alive, so that no id is reused
    for version, lag in [(4, 0), (1, 3)]:
        if way == "open":
            stream(worker, version)
        else:
            items.append(worker.get(version, into={"w": array} if way == "into" else None))
        assert standing(run) == (worker.version, lag) == (version, lag)


def test_new_dicts_around_other_arrays_are_other_targets(run, trainer, worker):
    policy, opponent = np.zeros(1), np.zeros(1)
    publish(trainer, 1, 2)
    worker.poll(into={"w": policy})
    worker.get(1, into={"w": opponent})
    assert (worker.version, standing(run)) == (1, (2, 0))


@pytest.mark.parametrize("form", ["module", "state_dict", "TensorDict"])
def test_a_module_is_known_by_its_tensors(run, trainer, worker, form):
    torch = pytest.importorskip("torch")
    target_of = {"module": lambda model: model, "state_dict": torch.nn.Module.state_dict}.get(form)
    target_of = target_of or pytest.importorskip("tensordict").TensorDict.from_module
    policy, opponent = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    for _ in range(2):
        trainer.publish(policy.state_dict())
    worker.poll(into=policy)
    worker.get(1, into=target_of(opponent))
    assert standing(run) == (2, 0)
    worker.get(1, into=target_of(policy))
    assert standing(run) == (1, 1)


def test_readers_that_have_ended_do_not_count(join, run, trainer, worker):
    publish(trainer, 1)
    with pytest.raises(MemoryError), join() as failing:
        (failed := rt.Weights(failing)).poll()
        raise MemoryError(failed.version)
    publish(trainer, 2)
    worker.poll()
    publish(trainer, 3)
    with pytest.raises(MemoryError), rt.Weights(run) as failed:
        failed.poll()
        raise MemoryError
    assert standing(run) == (2, 1)


def test_the_diagnosis_names_the_latest_label(run, trainer, worker):
    publisher = rt.RolloutPublisher(run, 0, 1)
    publish(trainer, 40)
    worker.poll()
    publish(trainer, 25)
    publisher.store(0)
    assert "worker 0 is behind, on policy v40 (latest v25)" in run.status()["diagnosis"]


def test_a_seat_without_an_ordinal_is_judged_by_labels(server, run_name, run, trainer, worker):
    publish(trainer, 1)
    worker.poll()
    publish(trainer, 2, 3)
    with redis.Redis.from_url(server.url) as client:
        assert sum(client.hdel(key, "ordinal") for key in client.scan_iter(f"*{run_name}*seat:*"))
    assert standing(run) == (1, 2)
