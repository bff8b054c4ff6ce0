"""GRPOTransferDock with max_age above 1."""

import pytest

from rl_transport.compat.mindspeed import GRPOTransferDock
from tests.compat.mindspeed.support import StandInRay, claim, elsewhere, fill, firsts, rows

INPUTS = ["prompts", "responses", "response_length"]


@pytest.fixture
def dock():
    dock = StandInRay(GRPOTransferDock.remote(4, 2, max_age=2, GBS_train=2))
    fill(dock, range(8), "prompts", is_prompt=True)
    return dock


def generate(dock, count, **options):
    return dock.get_experience("actor_rollout", INPUTS, count, get_n_samples=False, **options)


def respond(dock, indexes, completed):
    tokens = rows(*([40 + index] for index in indexes))
    batch = dict.fromkeys(("responses", "response_length", "input_ids"), tokens)
    dock.put_experience({**batch, "rollout_completed": rows(*([c] for c in completed))}, indexes)


def test_rollout_gets_the_lowest_rows_with_seeds_and_ages(dock):
    assert dock.get_experience_status()["responses"].all()
    batch, indexes = generate(dock, 3)
    assert indexes == [0, 1, 2]
    assert list(batch.keys()) == [*INPUTS, "age", "original_length"]
    assert [firsts(batch, name)[0] for name in ("responses", "response_length", "age")] == [
        -1,
        0,
        0,
    ]
    assert INPUTS == ["prompts", "responses", "response_length"]
    assert dock.get_experience_status()["responses"].tolist() == [0, 0, 0, 1, 1, 1, 1, 1]


def test_a_short_batch_gets_fillers_whose_puts_change_nothing(dock):
    generate(dock, 7)
    batch, indexes = generate(dock, 8, dp_size=4)
    assert (indexes, firsts(batch, "prompts")) == ([7, -2, -2, -2], [7] * 4)
    respond(dock, indexes, [1, 0, 0, 0])
    assert generate(dock, 8) == (None, None)
    assert dock.get_incomplete_response_num() == 7


def test_unfinished_rows_come_again_with_their_response_so_far(dock):
    respond(elsewhere(dock), generate(dock, 8)[1], [1, 0, 1, 1, 0, 1, 1, 1])
    batch, indexes = generate(dock, 8)
    assert (indexes, firsts(batch, "responses")) == ([1, 4], [41, 44])


def test_others_get_a_training_batch_of_finished_groups(dock):
    respond(dock, generate(dock, 4)[1], [1, 0, 1, 1])
    assert not dock.all_consumed("actor_rollout")
    assert not dock.get_update_ready()
    assert claim(dock, "ref_log_prob", 3, get_n_samples=False) is None
    respond(dock, generate(dock, 5)[1], [0, 1, 1, 1, 1])
    assert dock.all_consumed("actor_rollout")
    assert dock.get_update_ready()
    assert claim(dock, "actor_train", 2) == [2, 3]
    assert not dock.all_consumed("actor_train")
    assert [claim(dock, "actor_train", 2) for _ in range(2)] == [[4, 5], None]
    assert dock.all_consumed("actor_train")


def test_clear_frees_trained_rows_and_puts_the_oldest_first(dock):
    generate(dock, 8)
    respond(dock, [0, 1, 4, 5, 7], [1, 1, 1, 1, 0])
    slow_worker = elsewhere(dock)
    assert generate(slow_worker, 1)[1] == [7]
    assert claim(dock, "actor_train", 4) == [0, 1, 4, 5]
    dock.clear()
    prompts = dock.get_experience_data()["prompts"]
    assert [cell and int(cell) for cell in prompts] == [6, 7, 2, 3, None, None, None, None]
    assert not dock.get_consumer_status()["actor_train"].any()

    respond(slow_worker, [7], [0])  # by its old index
    fill(dock, range(4, 8), "prompts", is_prompt=True)
    batch, indexes = generate(dock, 8)
    assert (indexes, firsts(batch, "age")) == ([1, 4, 5, 6, 7], [1, 0, 0, 0, 0])
    respond(dock, indexes, [1] * 5)
    assert dock.get_update_ready(require_max_age_all_finished=False)
    assert not dock.get_update_ready()
    respond(dock, [0], [1])
    assert dock.get_update_ready()


def test_misuse_is_refused(dock):
    with pytest.raises(ValueError, match="GBS_train"):
        GRPOTransferDock(4, 2, max_age=2)
    with pytest.raises(ValueError, match="get_n_samples=False"):
        claim(dock, "actor_rollout", 2)
    with pytest.raises(ValueError, match="rollout_completed"):
        fill(dock, [0], "responses")
