"""The DeepRacer adapter, with stand-ins for Coach's classes and for the host's module."""

import dataclasses
import enum
import inspect
import pickle
import sys
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

import rl_transport as rt
from rl_transport.compat import _site, deepracer
from rl_transport.compat.deepracer import DeepRacerRedisPubSubMemoryBackendParameters as Parameters
from tests.support import eventually

CHANNEL = "s3-prefix/job {1}"


class StandInTransition:
    def __init__(self, state, next_state, action):
        self._state, self._next_state, self.action = state, next_state, action
        self._n_step_discounted_rewards = None
        self.info = {"value": np.float32(0.5)}

    @property
    def n_step_discounted_rewards(self):
        raise AssertionError("as in Coach, the getter of an empty field raises")


class StandInEpisode:
    def __init__(self, label, length=1, frame=(2, 2)):
        states = [{"camera": np.full(frame, t % 256, np.uint8)} for t in range(length + 1)]
        self.transitions = [
            StandInTransition(states[t], dict(states[t + 1]), label) for t in range(length)
        ]
        self.discount, self.is_complete = 0.99, True

    def length(self):
        return len(self.transitions)

    __len__ = length


STAND_IN_COACH = SimpleNamespace(Episode=StandInEpisode, Transition=StandInTransition)


def episodes(count):
    return SimpleNamespace(num_steps=count)


def worker(index=0, workers=1, count=2, agent="agent", channel=CHANNEL):
    params = Parameters(channel=channel, num_workers=workers, rollout_idx=index)
    return deepracer.DeepRacerRolloutBackEnd(params, episodes(count), agent)


def trainer(agents=("agent",), channel=CHANNEL, **options):
    named = [SimpleNamespace(name=name) for name in agents]
    return deepracer.DeepRacerTrainerBackEnd(Parameters(channel=channel, **options), named)


def play(backend, *labels, **options):
    for label in labels:
        backend.store(StandInEpisode(label, **options))


def labels(backend, count):
    return [step["agent"].action for step in backend.fetch(episodes(count), timeout=60)]


def stats(join):
    objects = join().status()["objects"]
    return next(entry["stats"] for entry in objects if entry["kind"] == "episodes")


@pytest.fixture(autouse=True)
def installed(server, run_name, monkeypatch):
    monkeypatch.setitem(sys.modules, "rl_coach.core_types", STAND_IN_COACH)
    monkeypatch.delenv("MAX_MEMORY_STEPS", raising=False)
    deepracer.install(server.url, run_name)
    yield
    for site in list(_site._runs):
        site.disconnect()


def remote_worker(pipe, url, run, index, workers, count):
    sys.modules["rl_coach.core_types"] = STAND_IN_COACH
    deepracer.install(url, run, heartbeat_timeout=2)
    backend = worker(index, workers, count)
    while True:
        play(backend, *pipe.recv())
        pipe.send("stored")


def test_stored_episodes_are_fetched_without_asking_how_their_worker_is(monkeypatch):
    play(worker(count=5), *"abcde")
    monkeypatch.setattr(rt.Run, "status", lambda run: pytest.fail("that lists the whole run"))
    assert labels(trainer(), 5) == list("abcde")


def test_the_parameters_have_the_hosts_order_and_defaults():
    defaults = dataclasses.asdict(Parameters())
    assert defaults.pop("channel") == Parameters().channel
    assert list(inspect.signature(Parameters).parameters)[2] == "channel"
    assert list(defaults.items()) == [
        ("redis_address", ""),
        ("redis_port", 6379),
        ("orchestrator_params", None),
        ("run_type", "trainer"),
        ("orchestrator_type", "kubernetes"),
        ("deployed", False),
        ("num_workers", 1),
        ("rollout_idx", 0),
        ("network_type", "DEEP_CONVOLUTIONAL_NETWORK_SHALLOW"),
    ]


def test_install_replaces_the_two_classes_of_the_host(server, monkeypatch):
    stand_in_host = SimpleNamespace(DeepRacerRolloutBackEnd=int, DeepRacerTrainerBackEnd=int)
    monkeypatch.setitem(sys.modules, "markov.deepracer_memory", stand_in_host)
    deepracer.install(server.url, "job")
    assert stand_in_host.DeepRacerRolloutBackEnd is deepracer.DeepRacerRolloutBackEnd
    assert stand_in_host.DeepRacerTrainerBackEnd is deepracer.DeepRacerTrainerBackEnd


def test_without_a_url_the_server_is_the_one_in_the_parameters(server, run_name, join):
    deepracer.install(run=run_name)
    params = Parameters("127.0.0.1", server.port, CHANNEL)
    rollout = deepracer.DeepRacerRolloutBackEnd(params, episodes(1), "agent")
    learner = trainer(redis_address="127.0.0.1", redis_port=server.port)
    play(rollout, "a")
    learner.memory_purge()
    assert stats(join)["items"] == 1
    assert labels(learner, 1) == ["a"]
    endpoint = {"redis_address": "127.0.0.1", "redis_port": server.port}
    assert rollout.get_endpoint() == learner.get_endpoint() == endpoint


@pytest.mark.parametrize(("workers", "count"), [(1, 2), (2, 4), (3, 7), (4, 3)])
def test_episodes_come_in_order_and_are_numbered_anew_each_iteration(join, workers, count):
    team, learner = [worker(index, workers, count) for index in range(workers)], trainer()
    for iteration in range(3):
        for index in reversed(range(workers)):
            play(team[index], *((iteration, n) for n in range(index, count, workers)))
        assert labels(learner, count) == [(iteration, n) for n in range(count)]
        assert learner.get_total_episodes_in_rollout() == count
    assert (stats(join)["items"], stats(join)["dropped"]) == (0, 0)


@pytest.mark.parametrize(("index", "workers", "count"), [(2, 2, 4), (2, 3, 2)])
def test_a_surplus_worker_can_start_but_has_no_share(index, workers, count):
    backend = worker(index, workers, count)
    with pytest.raises(ValueError, match="no share"):
        play(backend, "a")


def test_the_trainer_may_start_first(background):
    fetched = background(labels, trainer(), 2)
    second = worker(1, 2)
    play(second, "b")
    first = worker(0, 2)
    play(first, "a")
    assert fetched.result(60) == ["a", "b"]


def test_the_number_of_episodes_is_read_on_each_fetch():
    rollout, learner, steps = worker(count=3), trainer(), episodes(3)
    for steps.num_steps in (3, 1, 2):
        play(rollout, 0, 1, 2)
        assert [step["agent"].action for step in learner.fetch(steps)] == [*range(steps.num_steps)]


def test_agents_go_in_lock_step_and_a_finished_one_gives_none():
    learner, left, right = trainer(["left", "right"]), worker(agent="left"), worker(agent="right")
    play(left, "l0", "l1", length=2)
    with pytest.raises(rt.Timeout, match="worker 0"):
        next(learner.fetch(episodes(2), timeout=0.2))
    play(right, "r0", length=3)
    play(right, "empty", length=0)
    steps = list(learner.fetch(episodes(2)))
    assert [{agent: t and t.action for agent, t in step.items()} for step in steps] == [
        {"left": left, "right": right}
        for left, right in [("l0", "r0"), ("l0", "r0"), (None, "r0"), ("l1", None), ("l1", None)]
    ]
    assert learner.get_rollout_steps() == {"left": 4, "right": 3}


def test_transitions_arrive_whole_without_pickle_and_each_frame_travels_once(join):
    rollout, sent = worker(count=1), StandInEpisode(7, length=20, frame=(120, 160))
    before = pickle.dumps(sent)
    rollout.store(sent)
    assert pickle.dumps(sent) == before
    assert stats(join)["bytes"] < 23 * 120 * 160
    got = [step["agent"] for step in trainer().fetch(episodes(1))]
    assert {type(transition) for transition in got} == {StandInTransition}
    np.testing.assert_equal(list(map(vars, got)), list(map(vars, sent.transitions)))
    assert len(pickle.loads(pickle.dumps(got))) == 20  # as the host's sample collector does


def test_other_classes_need_allow_pickle(server, run_name):
    with pytest.raises(rt.CodecError, match=r"\['action'\].*allow_pickle"):
        play(worker(), Fraction(1, 3))
    deepracer.install(server.url, run_name, allow_pickle=True)
    rollout = worker()
    play(rollout, Fraction(1, 3))
    assert labels(trainer(), 1) == [Fraction(1, 3)]


StandInNetwork = enum.Enum("StandInNetwork", {"SHALLOW": "DEEP_CONVOLUTIONAL_NETWORK_SHALLOW"})


@pytest.mark.parametrize(
    ("network", "cap"), [(StandInNetwork.SHALLOW, 10_000), ("DEEP_CONVOLUTIONAL_NETWORK", 3_000)]
)
def test_the_network_sets_the_step_cap(network, cap):
    rollout, learner = worker(count=3), trainer(network_type=network)
    for length in (1, cap - 1, 1):
        episode = StandInEpisode("", 0)
        episode.transitions = [StandInTransition(None, None, None) for _ in range(length)]
        rollout.store(episode)
    assert len(labels(learner, 3)) == cap


@pytest.mark.parametrize(
    ("lengths", "accepted"), [([2, 3, 1], 2), ([2, 4, 1], 1), ([9, 1, 1], 1), ([1, 1, 1], 3)]
)
def test_the_cap_keeps_a_prefix_of_whole_episodes_over_all_agents(monkeypatch, lengths, accepted):
    monkeypatch.setenv("MAX_MEMORY_STEPS", "10")
    learner, backends = trainer("ab"), [worker(count=3, agent=agent) for agent in "ab"]
    for length in lengths:
        for backend in backends:
            play(backend, "", length=length)
    steps = sum(lengths[:accepted])
    assert len(list(learner.fetch(episodes(3)))) == steps
    assert learner.get_rollout_steps() == {"a": steps, "b": steps}
    assert learner.get_total_episodes_in_rollout() == accepted
    with pytest.raises(rt.Timeout):
        next(learner.fetch(episodes(3), timeout=0))
    assert learner.get_rollout_steps() == {"a": 0, "b": 0}
    assert learner.get_total_episodes_in_rollout() == 0


def test_episodes_played_past_the_cap_never_reach_a_later_iteration(monkeypatch):
    monkeypatch.setenv("MAX_MEMORY_STEPS", "3")
    fast, slow, learner = worker(0, 3, 3), worker(2, 3, 3), trainer()
    middle = worker(1, 3, 3)
    for _ in range(2):
        play(fast, "long", length=2)
        play(middle, "past the cap", length=2)
        assert labels(learner, 3) == ["long", "long"]
    play(slow, "two policies old")
    for backend in (fast, middle, slow):
        play(backend, "new")
    assert labels(learner, 3) == ["new"] * 3


def test_two_jobs_on_one_server_do_not_meet():
    mine, theirs = worker(count=1), worker(count=1, channel="other")
    play(mine, "mine")
    play(theirs, "theirs")
    assert labels(trainer(), 1) == ["mine"]
    assert labels(trainer(channel="other"), 1) == ["theirs"]


def test_the_server_holds_little_more_than_the_budget(server, run_name, join, background):
    deepracer.install(server.url, run_name, max_bytes=250_000)
    learner, team = trainer(), [worker(index, 2, 12) for index in range(2)]
    watcher = rt.TrainerFetcher(join(), name=CHANNEL, agents=["agent"])
    playing = [
        background(play, backend, *range(index, 12, 2), frame=(50_000,))
        for index, backend in enumerate(team)
    ]
    eventually(lambda: watcher.stats()["blocked_workers"] == 2)
    seen = [
        (step["agent"].action, watcher.stats()["bytes"]) for step in learner.fetch(episodes(12))
    ]
    assert [label for label, _ in seen] == list(range(12))
    assert max(stored for _, stored in seen) < 250_000 + 110_000
    assert [future.result(60) for future in playing] == [None, None]


def test_a_killed_worker_is_left_out_and_takes_part_again_when_restarted(server, run_name, spawn):
    learner, survivor = trainer(), worker(0, 2, 6)
    victim = spawn(remote_worker, server.url, run_name, 1, 2, 6)
    victim.send([1])
    victim.receive()
    victim.kill()
    play(survivor, 0, 2, 4)
    assert labels(learner, 6) == [0, 1, 2, 4]
    assert learner.get_total_episodes_in_rollout() == 4
    play(survivor, 0, 2, 4)
    assert labels(learner, 6) == [0, 2, 4]
    restarted = worker(1, 2, 6)
    play(survivor, 0, 2, 4)
    play(restarted, 1, 3, 5)
    assert labels(learner, 6) == [0, 1, 2, 3, 4, 5]


def test_a_worker_that_restarts_within_an_iteration_neither_repeats_nor_overwrites():
    play(worker(), "before")
    restarted = worker()
    play(restarted, "again", "after")
    assert labels(trainer(), 2) == ["before", "after"]


def test_a_worker_that_plays_twice_for_one_checkpoint_does_not_stay_ahead():
    rollout, learner = worker(count=1), trainer()
    play(rollout, "first", "surplus")
    assert labels(learner, 1) == ["first"]
    play(rollout, "second")
    assert labels(learner, 1) == ["second"]


def test_with_no_worker_left_fetch_raises_and_can_be_repeated():
    learner = trainer()
    worker().close()
    with pytest.raises(rt.WorkerFailed, match="no episode of iteration 0"):
        labels(learner, 2)
    restarted = worker()
    play(restarted, "a", "b")
    assert labels(learner, 2) == ["a", "b"]


def test_a_restarted_trainer_gets_the_rest_of_the_iteration():
    rollout, crashed = worker(count=3), trainer()
    play(rollout, 0, 1, 2)
    next(crashed.fetch(episodes(3)))
    learner = trainer()
    assert labels(learner, 3) == [1, 2]
    play(rollout, 3, 4, 5)
    assert labels(learner, 3) == [3, 4, 5]


def test_bad_settings_are_named(monkeypatch):
    with pytest.raises(ValueError, match="episodes, not 0"):
        worker(count=0)
    with pytest.raises(ValueError, match="num_workers"):
        worker(workers=0)
    monkeypatch.setenv("MAX_MEMORY_STEPS", "many")
    with pytest.raises(ValueError, match="MAX_MEMORY_STEPS"):
        trainer()
