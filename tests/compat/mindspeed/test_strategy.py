"""DataStrategy, the multimodal dock and `install`, with stand-ins for the host's modules."""

import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from rl_transport.compat import mindspeed
from rl_transport.compat.mindspeed import DataStrategy, MMGRPOTransferDock
from tests.compat.mindspeed.support import StandInMetric, StandInRay, claim, fill, firsts, rows

either_strategy = pytest.mark.parametrize("name", ["td", "tq"])


@pytest.fixture
def stand_in_module(monkeypatch):
    def add(name, **attributes):
        module = SimpleNamespace(__spec__=None, **attributes)
        monkeypatch.setitem(sys.modules, f"mindspeed_rl.{name}", module)
        return module

    return add


def test_importing_needs_neither_host_nor_ray_nor_torch():
    program = (
        "import sys; sys.modules.update(ray=None, torch=None, mindspeed_rl=None);"
        "import rl_transport.compat.mindspeed"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_install_replaces_the_hosts_classes(stand_in_module, server, run_name):
    original = object()
    defining = stand_in_module("trainer.utils.data_strategy", DataStrategy=original)
    importing = stand_in_module("trainer.grpo_trainer_hybrid", DataStrategy=original)
    stand_in_module("utils.metrics", Metric=StandInMetric)
    mindspeed.install(server.url, run_name, timeout=7)
    assert defining.DataStrategy is importing.DataStrategy is DataStrategy
    dock = mindspeed.GRPOTransferDock(1, 1)
    assert (type(dock.get_metrics()), dock.timeout) == (StandInMetric, 7)


def test_strategies_have_aliases():
    configured = SimpleNamespace(data_strategy="Transfer_Queue")
    assert [DataStrategy(configured, name).strategy for name in (None, "dock")] == ["tq", "td"]
    assert DataStrategy(SimpleNamespace()).strategy == "td"
    with pytest.raises(ValueError, match="'pipe'"):
        DataStrategy(configured, "pipe")


@either_strategy
def test_ppo_gets_groups_without_a_training_batch_size(name):
    strategy = DataStrategy(SimpleNamespace(), name)
    docks = strategy.build_ppo(2, 2, StandInMetric(), ["values"], ["critic_train"])
    assert (docks.mm_td, strategy.sampling_td, strategy.prefetch_sampling_index(1)) == (None,) * 3
    fill(strategy, range(4), "values")
    worker = StandInRay(pickle.loads(pickle.dumps(strategy)).td)
    assert claim(worker, "critic_train", 4, ["values"]) == [0, 1, 2, 3]
    worker.update_metrics("loss", [1.0], True)
    strategy.update_metrics("loss", [2.0], cumulate=True)
    assert strategy.get_metrics().metric == {"loss": [1.0, 2.0]}
    strategy.clear_main()
    assert not worker.all_consumed("critic_train")


@either_strategy
def test_dapo_copies_groups_from_its_sampling_dock(name, stand_in_module):
    stand_in_module("utils.utils", is_multimodal=lambda: True)
    strategy = DataStrategy(SimpleNamespace(), name)
    strategy.build_dapo(True, 1, 2, 2, StandInMetric(), 1, 2, None, ["dynamic_sampling"])
    strategy.put_sampling(
        {"prompts": rows([1], [1], [5], [5])}, strategy.prefetch_sampling_index(4)
    )
    strategy.put_mm({"labels": ["a", "b"], "prompts": None}, range(4), sampling=True)
    sampling, media = StandInRay(strategy.sampling_td), StandInRay(strategy.mm_sampling_td)
    batch, indexes = sampling.get_experience("dynamic_sampling", ["prompts"], indexes=[2, 3])
    strategy.put_main(batch, strategy.prefetch_main_index(2))
    strategy.put_mm_data(media.get_experience_dict(["labels"], indexes), [0])
    strategy.clear_sampling("dynamic_sampling")
    strategy.clear_mm(sampling=True)
    assert (strategy.get_cur_index(), sampling.get_cur_index()) == (2, 0)
    assert media.get_columns("rule_reward") == []
    batch, indexes = StandInRay(strategy.td).get_experience("actor_train", ["prompts"], 2)
    assert firsts(batch, "prompts") == [5, 5]
    labels = StandInRay(strategy.mm_td).get_experience("rule_reward", ["labels"], indexes)
    assert labels == {"labels": ["b"]}


def test_a_tq_dock_is_a_topic_and_replaces_that_of_an_earlier_launch():
    for _ in range(2):
        strategy = DataStrategy(SimpleNamespace(multi_turn_enable=True), "tq")
        dock = StandInRay(strategy.build_grpo(2, 1, None, 2, 1, ["a"], False, ["a"]).td)
        assert dock.get_incomplete_response_num() == 0
        fill(strategy, [0, 1], "prompts", is_prompt=True)
    assert mindspeed.get_transfer_queue_client().all_updated("prompts")
    assert dock.get_columns("rule_reward") == ["prompts", "responses", "response_length", "a"]
    assert "response_mask" in dock.get_columns(None)
    assert dock.get_experience_dict(["prompts"], [1]) == {"prompts": rows([1])}
    fill(dock, [0], "responses", data_status="partial_ready")
    assert not dock.get_update_ready()
    fill(dock, [0], "responses")
    assert dock.get_update_ready()


def test_the_multimodal_dock_maps_samples_to_prompts():
    dock = StandInRay(MMGRPOTransferDock.remote(2, 2))
    batch = {
        "image": [torch.zeros(1, 3), torch.ones(1, 5)],
        "pixel_values": [torch.zeros(2, 4), torch.ones(3, 4)],
        "image_grid_thw": [torch.tensor([[1, 1, 2]]), torch.tensor([[1, 1, 3]])],
        "image_num": [1, 2],
        "labels": ["a", "b"],
        "unknown": object(),
    }
    dock.put_experience(batch, [0, 1])
    assert dock.get_columns("actor_train") == dock.get_columns("nobody") == []
    dock.put_experience({"video_num": rows([0], [0])}, [0, 1])
    columns = [*dock.get_columns("actor_train"), "image", "labels"]
    found = dock.get_experience("actor_train", columns, [2, 3, 0, 1])
    assert (found["image"].shape, found["pixel_values"].shape) == ((1, 8), (5, 4))
    assert (found["image_num"].tolist(), found["labels"]) == ([[2], [1]], ["b", "a"])
    assert dock.get_experience_dict(["labels"], [2, 0, -2], False) == {"labels": ["b", "a", "a"]}
    with pytest.raises(ValueError, match="'video' has no data"):
        dock.get_experience("actor_train", ["video"], [0])
    reusing = MMGRPOTransferDock(1, 1, reuse_image_embeds=True)
    assert reusing.consumer_columns["actor_rollout"][0] == "vit_embeds"
