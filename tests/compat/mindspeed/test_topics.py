"""TransferQueueManager and its client."""

import pickle

import pytest
import torch

import rl_transport as rt
from rl_transport.compat.mindspeed import TransferQueueManager, get_transfer_queue_client
from tests.compat.mindspeed.support import StandInMetric, claim, fill, firsts, rows

COLUMNS = ["prompts", "responses", "prompt_length", "response_length"]
CONSUMERS = ["actor_rollout", "actor_train"]


@pytest.fixture
def client():
    assert TransferQueueManager.remote(2, 50000).init_ready.remote().result()
    client = get_transfer_queue_client()
    client.add_topic(2, 2, COLUMNS, CONSUMERS, timeout=0.01, metrics=StandInMetric())
    return client


def test_managers_are_found_by_name_and_start_empty(client):
    with pytest.raises(ValueError, match="no manager called 'second'"):
        get_transfer_queue_client("second")
    TransferQueueManager.options(name="second").remote()
    get_transfer_queue_client("second").add_topic(3, 1, ["a"], ["b"])
    assert get_transfer_queue_client().get_max_len() == 4
    TransferQueueManager.remote()
    with pytest.raises(ValueError, match="no topic"):
        client.get_max_len()


def test_topics_are_added_resized_cleared_and_deleted(client):
    other = pickle.loads(pickle.dumps(client))
    with pytest.raises(ValueError, match="exists already"):
        other.add_topic(1, 1, ["a"], ["b"])
    client.add_topic(1, 1, ["a"], ["b"], topic="odd {name} *")
    fill(client, range(4), "prompts")
    assert other.all_updated("prompts")
    client.clear_topic()
    assert not other.all_updated("prompts")
    client.clear_and_resize_topic(2, 3)
    fill(other, range(6), "prompts")
    assert claim(other, "actor_train", 3) in ([0, 1, 2], [3, 4, 5])
    client.delete_topic()
    client.add_topic(1, 1, ["new"], ["newcomer"])
    assert (other.get_columns(), other.get_columns(topic="odd {name} *")) == (["new"], ["a"])
    client.reset_all()
    with pytest.raises(ValueError, match="no topic"):
        other.clear_topic()


def test_registered_columns_are_the_default(client):
    fill(client, range(4), "prompts")
    client.register_consumer_columns_dict({"actor_rollout": ["prompts"]})
    client.register_consumer_columns_dict({"actor_train": ["prompts"]})
    assert (client.get_columns("actor_rollout"), client.get_columns()) == ([], COLUMNS)
    batch, indexes = client.get_experience("actor_train", experience_count=4, pad=False)
    assert [cell.tolist() for cell in batch["prompts"]] == [[index] for index in indexes]
    with pytest.raises(ValueError, match="no columns"):
        client.get_experience("actor_rollout", experience_count=2)
    with pytest.raises(ValueError, match="experience_count or indexes"):
        client.get_experience("actor_train")


def test_gets_by_index_are_sorted_and_never_silently_short(client, caplog):
    fill(client, [3, 9, 0, -2], "prompts")
    assert "[9] are dropped" in caplog.text
    batch, indexes = client.get_experience("actor_train", ["prompts"], indexes=[3, 0])
    assert indexes == firsts(batch, "prompts") == [0, 3]
    assert client.get_experience("actor_rollout", ["prompts"], indexes=[1]) == (None, None)
    with pytest.raises(rt.Timeout, match=r"\[1\]"):
        claim(client, "actor_rollout", None, indexes=[0, 1])
    assert claim(client, "actor_rollout", 2, indexes=[0, 1], allow_partial_ready_data=True) == [0]
    batch, indexes = client.get_experience(
        "actor_rollout", ["prompts"], 2, [0], dp_size=2, require_dp_padding=True
    )
    assert (indexes, firsts(batch, "prompts")) == ([0, -2], [0, 0])


def test_cells_are_empty_partial_or_ready(client):
    fill(client, [0, 1], "prompts", data_status="partial_ready")
    assert not client.all_updated("prompts")
    assert claim(client, "actor_train", 2) is None
    partial = {"allow_partial_ready_data": True, "get_n_samples": False}
    assert claim(client, "actor_train", 4, **partial) == [0, 1]
    with pytest.raises(ValueError, match="get_n_samples"):
        claim(client, "actor_train", 4, allow_partial_ready_data=True)
    with pytest.raises(ValueError, match="data_status"):
        fill(client, [0], "prompts", data_status="half")
    fill(client, range(4), "prompts")
    client.clear_data_status(["prompts"], [2])
    assert claim(client, "actor_rollout", 4, **partial) == [0, 1, 3]


def test_a_consumers_status_can_be_reset(client):
    fill(client, range(4), "prompts")
    assert claim(client, "actor_train", 4) == [0, 1, 2, 3]
    assert client.all_consumed("actor_train")
    client.reset_consumer_status("actor_train", indexes=[2, 3, -2])
    assert [claim(client, "actor_train", 2) for _ in range(2)] == [[2, 3], None]
    client.reset_consumer_status("actor_train")
    assert claim(client, "actor_train", 4) == [0, 1, 2, 3]


def test_lengths_are_balanced(client):
    client.put_experience(dict.fromkeys(COLUMNS, rows([9], [6], [5], [1])), range(4))
    options = {"get_n_samples": False, "use_batch_seqlen_balance": True}
    assert claim(client, "actor_train", 2, **options) == [1, 2]


def test_partial_rollout(client):
    client.delete_topic()
    client.add_topic(3, 1, COLUMNS, CONSUMERS, max_age=2, GBS_train=1)
    fill(client, range(3), "prompts")
    fill(client, [2], "responses", data_status="partial_ready")
    assert not client.all_consumed("actor_rollout", get_n_samples=False)
    fill(client, [0], "responses")
    assert client.all_consumed("actor_rollout", get_n_samples=False)
    assert client.get_partial_rollout_stop_signal()
    assert client.get_incomplete_response_num() == 2
    assert claim(client, "actor_train", 1, ["responses"]) == [0]
    assert client.all_consumed("actor_train")
    assert claim(client, "actor_train", 1) is None

    client.refine_topic_for_partial_rollout()
    client.increment_ages()
    options = {"allow_partial_ready_data": True, "get_n_samples": False}
    batch, indexes = client.get_experience("actor_rollout", ["prompts", "age"], 1, **options)
    assert (indexes, firsts(batch, "prompts"), firsts(batch, "age")) == ([1], [2], [1])
    fill(client, [0], "responses")
    assert not client.get_partial_rollout_stop_signal()
    assert client.get_partial_rollout_stop_signal(require_max_age_all_finished=False)


def test_multimodal_topics_keep_shapes_and_labels_until_cleared(client):
    columns = {
        "pixel_values": torch.ones(2, 3),
        "labels": ["a", "b"],
        "image_num": torch.ones(2, 1),
    }
    where = {"topic": "multimodal"}
    client.add_topic(2, 1, list(columns), CONSUMERS, timeout=0, **where)
    client.put_experience(columns, [0, 1], unpad=False, **where)
    batch, indexes = client.get_experience("actor_train", list(columns), 2, **where)
    assert (batch["pixel_values"].shape, batch["image_num"].shape) == ((2, 3), (2, 1))
    assert batch["labels"] == ["a", "b"]
    client.clear_topic(**where)
    assert claim(client, "actor_train", None, ["labels"], indexes=indexes, **where) is None
    client.put_experience(batch, indexes, **where)
    assert client.all_updated("labels", **where)


def test_metrics_and_the_cursor(client):
    client.update_metrics("loss", [1.0], cumulate=True)
    get_transfer_queue_client().update_metrics("loss", [2.0], cumulate=True)
    assert type(client.get_metrics()) is StandInMetric
    assert client.get_metrics().metric == {"loss": [1.0, 2.0]}
    assert (client.prefetch_request_index(3), client.get_cur_index()) == ([0, 1, 2], 3)


def test_timers(client):
    assert client.get_timings() == dict.fromkeys(("put", "get", "put_prompt", "dispatch"), 0)
    fill(client, [0], "prompts")
    assert client.get_timing("put") > 0
    client.create_timing_item("own step")
    with pytest.raises(ValueError, match="exists already"):
        client.create_timing_item("own step")
    client.accumulate_timing("own step", 1.5)
    client.reset_timings()
    assert client.get_timing("own step") == 0
    client.accumulate_timing("own step", 0.25)
    client.accumulate_timing("own step", 0.5)
    assert client.get_timing("own step") == 0.75
    client.reset_all()
    client.reset_timings()
    with pytest.raises(ValueError, match="no timer"):
        client.get_timing("own step")
