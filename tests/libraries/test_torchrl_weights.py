"""TorchRL's collectors act with the weights that `WeightsScheme` has last sent."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.envs import GymEnv

import rl_transport as rt
from rl_transport.torchrl import WeightsScheme
from tests.support import eventually


def pendulum():
    return GymEnv("Pendulum-v1")


class Plain(torch.nn.Module):
    """A collector wraps such a policy, which gives its parameters other names."""

    def __init__(self):
        super().__init__()
        self.module = policy_of().module

    def forward(self, observation, policy_version):
        return self.module(observation)


def policy_of(action=0.0):
    """It always takes that action, so a rollout shows which weights have played it."""
    policy = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"])
    policy.module.weight.data.zero_()
    policy.module.bias.data.fill_(action)
    return policy


def actions_in(rollout):
    return rollout["action"].unique().tolist()


@pytest.fixture
def scheme(server, run_name):
    made = []

    def make():
        made.append(WeightsScheme(server.url, run_name))
        return made[-1]

    yield make
    for each in made:
        each.shutdown()


@pytest.mark.parametrize("has_factory", [False, True])
def test_workers_in_other_processes_have_each_update_when_it_returns(join, scheme, has_factory):
    run, policy = join(), policy_of(0.0 if has_factory else 0.125)
    rt.Weights(run).publish(TensorDict.from_module(policy_of(-1)))  # an earlier job's
    collector = MultiSyncCollector(
        [pendulum] * (1 if has_factory else 2),
        **({"policy_factory": Plain} if has_factory else {"policy": policy}),
        frames_per_batch=8,
        weight_sync_schemes={"policy": scheme()},
        track_policy_version=True,
    )
    try:
        rollouts = iter(collector)
        first = next(rollouts)
        assert actions_in(first) == [policy.module.bias.item()]
        start = first["next", "policy_version"].unique().item()
        ways = [policy, policy.state_dict(), TensorDict.from_module(policy)]
        for version, weights in enumerate(ways if has_factory else [None, *ways], 1):
            policy.module.bias.data.fill_(version / 4)
            collector.update_policy_weights_(weights)
            rollout = next(rollouts)
            assert actions_in(rollout) == [version / 4]
            assert (rollout["next", "policy_version"] == start + version).all()

        with pytest.raises(ValueError, match="worker_ids"):
            collector.update_policy_weights_(policy, worker_ids=[0])
        if has_factory:
            with pytest.raises(ValueError, match="pass the weights"):
                collector.update_policy_weights_()
            with pytest.raises(rt.WorkerFailed, match=r"only the weights have \['bias', 'weight"):
                collector.update_policy_weights_(policy.module)
        else:
            collector.procs[0].kill()
            with pytest.raises(rt.WorkerFailed):
                collector.update_policy_weights_()
    finally:
        collector.shutdown(raise_on_error=False)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_collector_that_was_started_apart_follows_one_trainer_after_another(join, scheme):
    sender, policy = scheme(), policy_of(0.25)
    sender.init_on_sender(model=policy)
    collector = Collector(
        pendulum, policy_of(), frames_per_batch=4, weight_recv_schemes={"policy": scheme()}
    )
    rollouts = iter(collector)
    assert actions_in(next(rollouts)) == [0.25]
    policy.module.bias.data.fill_(0.5)
    sender.send()
    collector.receive_weights()
    assert actions_in(next(rollouts)) == [0.5]

    for action in (0.75, 1.0):
        with join() as run:
            run.begin()
            rt.Weights(run).publish(policy_of(action).state_dict(), version=0)
            eventually(lambda action=action: actions_in(next(rollouts)) == [action])

    rt.Weights(join()).publish(policy.module.state_dict())
    with pytest.raises(RuntimeError, match="no longer gets the trainer's weights"):
        eventually(lambda: next(rollouts) is None)
    collector.shutdown()


def test_bad_input_is_refused(join, scheme):
    with pytest.raises(TypeError, match="the run's name"):
        WeightsScheme(run=join())
    with pytest.raises(ValueError, match="no model of its own"):
        scheme().init_on_sender()
    with pytest.raises(RuntimeError, match="init_on_sender"):
        scheme().send(policy_of())
