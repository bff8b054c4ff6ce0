"""TransferDock, GRPOTransferDock outside partial rollout, and the padded batch."""

import pytest
import torch
from tensordict import TensorDict

import rl_transport as rt
from rl_transport.compat.mindspeed import GRPOTransferDock, TransferDock
from tests.compat.mindspeed.support import (
    StandInMetric,
    StandInRay,
    claim,
    elsewhere,
    fill,
    firsts,
    rows,
)


def make(prompts=4, samples=2, **options):
    return StandInRay(GRPOTransferDock.remote(prompts, samples, **options))


def test_the_base_dock_has_the_hosts_attributes_and_accessors():
    dock = TransferDock(2, 2, ["a", "b"], None, None)
    assert (dock.prompts_num, dock.n_samples_per_prompt, dock.max_len) == (2, 2, 4)
    assert (dock.experience_columns, dock.timeout, dock.timeout_interval) == (["a", "b"], 300, 5)
    dock._put(["a"], [rows([1], [2], [3])], [3, -2, 0])
    dock._put(["a"], [[torch.ones(1, 8)]], [0])
    assert [cell.tolist() for cell in dock._get(["a"], [3, 0])[0]] == [[1], [[1.0] * 8]]
    assert dock.experience_data["a"][3].tolist() == [1]
    assert dock.get_experience_data()["b"] == [None] * 4
    assert dock.experience_data_status["a"].tolist() == [1, 0, 0, 1]
    assert dock.get_experience_len() == 4
    dock.delete()
    with pytest.raises(ValueError, match="deleted"):
        dock.get_experience_status()


def test_a_bad_put_is_refused_and_stores_nothing():
    dock = TransferDock(2, 1, ["a"])
    for columns, indexes, cause in [
        (["c"], [0, 1], "no column 'c'"),
        (["a"], [], "empty"),
        (["a"], None, "must list"),
        (["a"], [0, 2], "no index 2"),
        (["a"], [0], "2 rows for 1 indexes"),
    ]:
        with pytest.raises(ValueError, match=cause):
            dock._put(columns, [rows([1], [2])], indexes)
    assert dock.get_experience_status()["a"].tolist() == [0, 0]


def test_batches_are_padded_and_cut_back():
    dock = make(2, 1)
    dock.put_experience({"prompts": rows([7], [1, 2, 3]), "rm_scores": torch.ones(2)}, [0, 1])
    batch, indexes = dock.get_experience("trainer", ["prompts", "rm_scores"], indexes=[0, 1])
    assert isinstance(batch, TensorDict)
    assert batch.batch_size == ()
    assert list(batch.keys()) == ["prompts", "rm_scores", "original_length"]
    assert batch["prompts"].tolist() == [[7, 0, 0], [1, 2, 3]]
    assert batch["original_length"].tolist() == [1, 3, 1, 1]
    assert (batch["prompts"].dtype, batch["original_length"].dtype) == (torch.int32, torch.int64)
    other = make(2, 1)
    other.put_experience(batch, indexes)
    assert [cell.tolist() for cell in other.get_experience_data()["prompts"]] == [[7], [1, 2, 3]]
    with pytest.raises(ValueError, match="1 entries for 2 cells"):
        other.put_experience({"prompts": batch["prompts"], "original_length": [1]}, indexes)


def test_wide_integers_bfloat16_and_matrices_come_back_unharmed():
    dock = make(2, 1)
    columns = {
        "prompts": rows([2**32 + 5], [1]),
        "returns": torch.ones(2, 3, dtype=torch.bfloat16),
        "labels": [torch.ones(1, 8), torch.ones(2, 8)],
    }
    dock.put_experience(columns, [0, 1])
    batch, _ = dock.get_experience("trainer", list(columns), 2)
    assert firsts(batch, "prompts") == [2**32 + 5, 1]
    assert batch["returns"].dtype == torch.bfloat16
    assert batch["labels"].sum((1, 2)).tolist() == [8, 16]


def test_each_consumer_gets_each_ready_group_once():
    dock = make()
    fill(dock, [0, 2, 3, 5], "prompts")
    assert dock.get_experience("actor_train", ["prompts"], 4) == (None, None)
    assert claim(dock, "actor_train", 2) == [2, 3]
    assert claim(dock, "actor_train", 2) is None
    assert sorted(claim(dock, "trainer", 4, get_n_samples=False)) == [0, 2, 3, 5]
    fill(dock, range(8), "prompts")
    assert claim(dock, "trainer", 2) == [6, 7]
    batch, indexes = dock.get_experience("actor_train", ["prompts"], 4)
    assert firsts(batch, "prompts") == indexes
    assert [index + 1 for index in indexes[::2]] == indexes[1::2]
    assert not dock.all_consumed("actor_train")
    assert sorted(indexes + claim(dock, "actor_train", 2)) == [0, 1, 4, 5, 6, 7]
    assert dock.all_consumed("actor_train")
    status = dock.get_consumer_status()
    assert status["trainer"].tolist() == [1, 0, 1, 1, 0, 1, 1, 1]
    assert (len(status), status["rule_reward"].dtype) == (10, torch.int32)


def test_the_choice_of_rows_is_random():
    dock = make(64, 1)
    fill(dock, range(64), "prompts")
    assert set(claim(dock, "trainer", 32)) != set(claim(dock, "actor_train", 32))


def test_grouped_claims_stop_at_the_training_batch():
    dock = make(GBS_train=1)
    fill(dock, range(8), "prompts")
    assert claim(dock, "actor_train", 2)
    assert claim(dock, "actor_train", 2) is None
    assert claim(dock, "actor_train", 2, get_n_samples=False)


def test_bad_gets_are_refused():
    dock = make(addition_columns=["extra"], addition_consumers=["critic"])
    assert claim(dock, "critic", 2, ["extra"]) is None
    for arguments, cause in [
        (("nobody", ["prompts"], 2), "no consumer"),
        (("critic", ["age"], 2), "no column"),
        (("critic", ["prompts"], 16), "only 8 rows"),
        (("critic", ["prompts"], 6), "must divide"),
        (("critic", ["prompts"], 1), "multiple of"),
        (("critic", ["prompts"], 0), "at least 1"),
        (("critic", ["prompts"]), "experience_count or indexes"),
        (("critic", ["prompts"], None, 1, [8]), "no index 8"),
    ]:
        with pytest.raises(ValueError, match=cause):
            dock.get_experience(*arguments)


def test_a_get_by_index_waits_keeps_the_order_and_may_be_repeated(background):
    dock = make()
    waiting = background(elsewhere(dock).get_experience, "trainer", ["prompts"], indexes=[5, 1])
    fill(dock, [1, 5], "prompts")
    assert firsts(waiting.result()[0], "prompts") == [5, 1]
    assert claim(dock, "trainer", None, indexes=[1, 5]) == [1, 5]
    with pytest.raises(rt.Timeout, match=r"'prompts' is not ready at indexes \[2\]"):
        dock.get_experience("trainer", ["prompts"], indexes=[1, 2], timeout=0.01)
    assert dock.get_consumer_status()["trainer"].tolist() == [0, 1, 0, 0, 0, 1, 0, 0]


def test_a_claim_can_wait(background):
    dock = make()
    waiting = background(claim, elsewhere(dock), "trainer", 2, timeout=60)
    fill(dock, [4, 5], "prompts")
    assert waiting.result() == [4, 5]


@pytest.mark.parametrize(("samples", "shares"), [(1, [[1, 2], [0, 3]]), (2, [[2, 3, 4, 5]])])
def test_lengths_are_balanced(samples, shares):
    dock = make(4, samples)
    lengths = rows(*([length] for length in (9, 6, 5, 1) for _ in range(samples)))
    dock.put_experience(
        dict.fromkeys(("prompts", "prompt_length", "response_length"), lengths), range(4 * samples)
    )
    for share in shares:
        assert claim(dock, "actor_train", 2 * samples, use_batch_seqlen_balance=True) == share


def test_the_cursor_and_the_metrics_start_again_with_the_rows():
    initial = StandInMetric()
    initial.metric["given"] = 1
    dock = make(metrics=initial)
    assert [dock.prefetch_request_index(6) for _ in range(3)] == [list(range(6)), [6, 7], None]
    assert dock.get_cur_index() > 8
    dock.update_metrics("last", 1)
    elsewhere(dock).update_metrics("last", 2)
    dock.update_metrics("all", [1.0], cumulate=True)
    elsewhere(dock).update_metrics("ignored", {"all": (2.0,), "long": [0.5] * 5000}, True)
    metrics = elsewhere(dock).get_metrics()
    assert type(metrics) is StandInMetric
    assert metrics.metric == {"given": 1, "last": 2, "all": [1.0, 2.0], "long": [0.5] * 5000}
    fill(dock, range(8), "prompts")
    claim(dock, "trainer", 8)
    dock.clear()
    assert (dock.get_metrics().metric, dock.get_cur_index()) == ({}, 0)
    assert dock.prefetch_request_index(1) == [0]
    assert not dock.get_experience_status()["prompts"].any()
    fill(dock, range(8), "prompts")
    assert claim(dock, "trainer", 8) == list(range(8))


def test_metrics_can_be_summed_up_without_the_host():
    dock = make()
    dock.update_metrics("reward", torch.tensor([1.0, 3.0]), cumulate=True)
    with pytest.raises(TypeError, match="pass a list"):
        dock.update_metrics("reward", 1.0, cumulate=True)
    found = dock.get_metrics()
    summaries = (found.compute_min, found.compute_mean, found.compute_max)
    assert [summary("reward", found.metric["reward"]) for summary in summaries] == [1, 2, 3]


@pytest.mark.parametrize(
    ("consumer", "output"), [("actor_rollout", "responses"), ("rule_reward", "rm_scores")]
)
def test_a_late_put_stays_out_of_the_next_iteration(consumer, output, caplog):
    dock = make(1, 2)
    worker = elsewhere(dock)
    fill(dock, [0, 1], "prompts")
    indexes = claim(worker, consumer, 2)
    dock.clear()
    fill(dock, [0, 1], "prompts")
    fill(worker, indexes, output)
    assert not dock.get_experience_status()[output].any()
    assert "late put" in caplog.text
    fill(worker, claim(worker, consumer, 2), output)
    assert dock.get_experience_status()[output].all()


def test_iterations_leave_nothing_behind(server, run_name):
    dock, sizes = make(), []
    worker = elsewhere(dock)
    for _ in range(3):
        dock.put_experience({"prompts": torch.ones(8, 4)}, range(8))
        fill(worker, claim(worker, "actor_rollout", 8), "responses")
        dock.update_metrics("loss", 1.0)
        dock.clear()
        keys = server.client.keys(f"*{run_name}*table*")
        sizes.append(len(keys))
        assert not [key for key in keys if key.endswith((b":rows", b":leases", b":records"))]
    assert sizes[0] == sizes[2] > 0
