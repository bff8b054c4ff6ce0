import numpy as np
import pytest

import rl_transport as rt
from tests.episodes.support import MOMENT, PATIENCE, counters, crash


@pytest.mark.core
def test_poll_returns_the_newest_once_and_then_none(trainer, worker):
    assert (worker.poll(), worker.version) == (None, None)
    assert [trainer.publish(value) for value in "abc"] == [1, 2, 3]
    item = worker.poll()
    assert (item.value, item.version, worker.version) == ("c", 3, 3)
    assert worker.poll() is None
    assert worker.latest().value == "c"
    assert trainer.version is None


@pytest.mark.core
@pytest.mark.parametrize("size", [4, 500_000])
def test_a_late_joiner_is_served_after_the_trainer_has_left(join, size):
    with join() as run:
        rt.Weights(run).publish(np.arange(size))
    assert np.array_equal(rt.Weights(join()).latest(timeout=PATIENCE).value, np.arange(size))


@pytest.mark.core
def test_order_is_that_of_publication_whatever_the_labels(trainer, worker):
    for value, label in enumerate([100, 7, 7, 0, -1]):
        assert trainer.publish(value, version=label) == label
        item = worker.poll()
        assert (item.value, item.version, worker.version) == (value, label, label)
    assert trainer.publish("counted on") == 0


def test_a_reader_outlives_a_failed_trainer_whose_successor_counts_on(trainer, worker, join):
    trainer.publish("first")
    crash(trainer)
    with pytest.raises(rt.Timeout):
        worker.latest(min_version=2, timeout=MOMENT)
    assert rt.Weights(join()).publish("second") == 2
    assert worker.poll().value == "second"


@pytest.mark.core
def test_latest_waits_for_the_first_version(trainer, worker, background):
    waiting = background(worker.latest, timeout=PATIENCE)
    with pytest.raises(rt.Timeout, match="nobody has published"):
        worker.latest(timeout=MOMENT)
    trainer.publish("first")
    assert waiting.result(PATIENCE).value == "first"


@pytest.mark.core
def test_min_version_waits_for_a_label_that_high(trainer, worker, background):
    trainer.publish("from before a rollback", version=9)
    trainer.publish("low", version=2)
    with pytest.raises(rt.Timeout, match=r"at v2 .* not yet at v3"):
        worker.latest(min_version=3, timeout=MOMENT)
    waiting = background(worker.latest, min_version=3, timeout=PATIENCE)
    with pytest.raises(rt.Timeout):  # a second thread keeps its own timeout
        worker.latest(min_version=3, timeout=MOMENT)
    assert worker.version is None
    trainer.publish("high enough")
    assert waiting.result(PATIENCE).value == "high enough"


@pytest.mark.core
@pytest.mark.parametrize(("settings", "kept"), [({}, 2), ({"keep": 1}, 1), ({"keep": 4}, 4)])
def test_only_the_newest_versions_are_kept(join, settings, kept):
    weights = rt.Weights(join(), **settings)
    weights.publish(np.zeros(20_000))
    size = weights.stats()["bytes"]
    for _ in range(5):
        weights.publish(np.zeros(20_000))
        weights.poll()
    assert counters(weights, "produced", "items", "bytes") == (6, kept, kept * size)
    assert sum(counters(weights, "consumed", "dropped")) == 6 - kept


def test_keep_is_a_stored_setting(join):
    first = rt.Weights(join(), keep=3)
    with pytest.raises(rt.ConfigMismatch, match=r"configure\(keep=1\)"):
        rt.Weights(join(), keep=1)
    silent = rt.Weights(join())
    for value in range(5):
        silent.publish(value)
    assert counters(first, "items") == (3,)
    silent.configure(keep=1)
    assert counters(first, "items") == (1,)
    assert first.latest().value == 4


@pytest.mark.parametrize("copy", [True, False])
def test_what_was_published_and_read_never_changes(trainer, worker, copy):
    worker.poll()
    source = np.ones(200_000)
    trainer.publish(source)
    source[:] = 2
    held = worker.latest(copy=copy).value
    for _ in range(8):
        trainer.publish(source)
    assert (held == 1).all()


def test_names_keep_series_apart(join):
    run = join()
    actor, critic = rt.Weights(run, "actor"), rt.Weights(run, "actor:critic")
    assert [actor.publish("a"), actor.publish("b"), critic.publish("c")] == [1, 2, 1]
    assert (actor.latest().value, critic.latest().value) == ("b", "c")
    assert rt.Weights(run).poll() is None


def test_threads_that_share_a_handle_get_different_labels(trainer, background):
    threads = [background(lambda: [trainer.publish(n) for n in range(50)]) for _ in range(4)]
    labels = [label for thread in threads for label in thread.result(PATIENCE)]
    assert sorted(labels) == list(range(1, 201))


def test_threads_that_share_a_handle_poll_each_version_once(trainer, worker, background):
    for label in range(1, 21):
        trainer.publish(label)
        polls = [background(worker.poll) for _ in range(4)]
        assert [item.value for poll in polls if (item := poll.result(PATIENCE))] == [label]


def test_numpy_integers_serve_as_labels_and_settings(join):
    weights = rt.Weights(join(), keep=np.int64(1))
    labels = [weights.publish("a", version=np.int32(5))]
    labels += [weights.latest(min_version=np.uint8(5)).version, weights.version]
    assert [(type(label), label) for label in labels] == [(int, 5)] * 3


@pytest.mark.parametrize(
    ("error", "cause", "call"),
    [
        (ValueError, "keep", lambda run, weights: rt.Weights(run, keep=0)),
        (TypeError, "keep", lambda run, weights: weights.configure(keep=None)),
        (ValueError, "via", lambda run, weights: rt.Weights(run, via="post")),
        (TypeError, "version", lambda run, weights: weights.publish(1, version=1.5)),
        (ValueError, "version", lambda run, weights: weights.publish(1, version=2**63)),
        (rt.CodecError, "layer", lambda run, weights: weights.publish({"layer": object()})),
        (TypeError, "min_version", lambda run, weights: weights.latest(min_version="1")),
        (ValueError, "timeout", lambda run, weights: weights.latest(timeout=-1)),
        (TypeError, "into", lambda run, weights: weights.poll(into="policy")),
    ],
)
def test_bad_input_is_refused_by_name_and_changes_nothing(join, error, cause, call):
    run = join()
    weights = rt.Weights(run)
    weights.publish("good")
    with pytest.raises(error, match=cause):
        call(run, weights)
    assert weights.poll().value == "good"
    assert weights.publish("next") == 2


@pytest.mark.core
def test_get_reads_the_last_publication_with_a_label(join, worker):
    trainer = rt.Weights(join(), keep=4)
    for value, label in enumerate([10, 1, -1, 1, 100]):
        trainer.publish(value, version=label)
    assert worker.versions() == [-1, 1, 100]
    assert (worker.get(1).value, worker.version, worker.poll().value) == (3, 1, 4)
    with pytest.raises(rt.Gone, match=r"v10 .* stored versions are: -1, 1, 100"):
        worker.get(10)


@pytest.mark.core
def test_retained_versions_lie_outside_keep_and_outlive_their_handle(join, trainer, worker):
    trainer.publish("opponent")
    with join() as run:
        rt.Weights(run).retain(1)
    assert worker.latest().value == "opponent"
    for value in range(4):
        trainer.publish(value)
    assert (trainer.versions(), worker.get(1).value) == ([1, 4, 5], "opponent")
    with pytest.raises(rt.Gone):
        trainer.retain(2)
    for label in (1, 1, 5, 99):
        worker.release(label)
    assert trainer.versions() == [4, 5]


def test_retain_pins_the_publication_that_has_the_label_now(trainer, worker):
    def push_out():
        for label in (8, 9):
            trainer.publish(None, version=label)

    trainer.retain(trainer.publish("first", version=1))
    trainer.publish("after a resume", version=1)
    assert worker.get(1).value == "after a resume"
    push_out()
    assert worker.get(1).value == "first"
    trainer.retain(trainer.publish("third", version=1))
    push_out()
    assert (worker.get(1).value, trainer.stats()["items"]) == ("third", 3)


def test_versions_lists_more_than_a_page(join):
    weights = rt.Weights(join(), keep=2000)
    labels = [weights.publish(None, version=-n) for n in range(1100)]
    assert weights.versions() == labels


@pytest.mark.parametrize("method", ["get", "retain", "release"])
@pytest.mark.parametrize("label", [None, "1", 1.5])
def test_a_label_must_be_an_integer(trainer, method, label):
    with pytest.raises(TypeError, match="version"):
        getattr(trainer, method)(label)
