import pytest

import rl_transport as rt
from tests.episodes.support import MOMENT, PATIENCE, counters, crash, episode, serve
from tests.support import eventually

AGENTS = ["left", "right hand; 100%"]
LEFT, RIGHT = AGENTS


@pytest.fixture
def fetcher(join):
    return rt.TrainerFetcher(join(), agents=AGENTS)


@pytest.fixture
def team(join):
    """Opens the publishers of one worker's two agents."""

    def open_team(worker=0, num_workers=1):
        run = join()
        return [rt.RolloutPublisher(run, worker, num_workers, agent=agent) for agent in AGENTS]

    return open_team


def both(value):
    return dict.fromkeys(AGENTS, value)


def serve_in_one_loop(left, right, play=int):
    for number in left.requests(timeout=PATIENCE):
        left.store(play(number), number=number, timeout=PATIENCE)
        right.store(play(number), number=number, timeout=PATIENCE)


@pytest.mark.core
def test_an_episode_is_whole_once_every_agent_has_stored(fetcher, team):
    left, right = team()
    left.store("l", steps=3, version=5)
    with pytest.raises(rt.Timeout, match="episode 0 has only the parts of left"):
        fetcher.fetch([0], timeout=MOMENT)
    right.store("r", steps=4, version=4)
    with fetcher.fetch([0]) as (item,):
        assert (item.value, item.steps, item.version) == ({LEFT: "l", RIGHT: "r"}, 7, 4)
    assert counters(fetcher, "produced", "consumed", "items", "bytes") == (2, 2, 0, 0)


@pytest.mark.core
def test_agents_in_one_loop(fetcher, team, background):
    loops = [background(serve_in_one_loop, *team(worker, 2)) for worker in range(2)]
    assert fetcher.fetch(range(10), timeout=PATIENCE).values == [both(n) for n in range(10)]
    fetcher.finish()
    for loop in loops:
        loop.result(PATIENCE)
    assert counters(fetcher, "produced", "dropped") == (20, 0)


@pytest.mark.core
def test_agents_in_separate_threads_also_take_over_together(fetcher, team, background):
    handles = [*team(0, 3), *team(1, 3)]
    for handle in team(2, 3):
        handle.close()
    threads = [background(serve, handle, int) for handle in handles]
    assert fetcher.fetch(range(30), timeout=PATIENCE).values == [both(n) for n in range(30)]
    fetcher.finish()
    played = [sorted(thread.result(PATIENCE)) for thread in threads]
    assert (played[0], played[2]) == (played[1], played[3])
    assert sorted(played[0] + played[2]) == list(range(30))


@pytest.mark.core
def test_the_first_complete_set_wins_and_workers_are_never_mixed(fetcher, team):
    slow, quick = team(0, 2), team(1, 2)
    slow[0].store("slow", number=0)
    quick[1].store("quick", number=0)
    assert fetcher.fetch([0], at_least=0).keys == []
    quick[0].store("quick", number=0)
    slow[1].store("slow", number=0)
    (item,) = fetcher.fetch([0])
    assert (item.value, item.worker) == (both("quick"), 1)
    assert counters(fetcher, "items", "dropped_duplicate") == (2, 2)


@pytest.mark.parametrize("confirm", [True, False])
@pytest.mark.parametrize("end", [crash, rt.RolloutPublisher.close, None])
def test_parts_from_before_a_worker_restarted_are_not_completed(fetcher, team, end, confirm):
    old = team()
    for handle in (*old, old[0]):
        handle.store("old")
    for handle in old if end else ():
        end(handle)
    for handle in team():
        assert handle.store("new", confirm=confirm) == 1
    assert fetcher.fetch([0, 1], timeout=PATIENCE).values == [both("old"), both("new")]


def test_a_part_stored_before_the_other_agent_was_known_is_not_completed(join, team):
    first = rt.RolloutPublisher(join(), 0, 1, agent=LEFT)
    first.store("old")
    crash(first)
    for handle in team():
        handle.store("new")
    fetcher = rt.TrainerFetcher(join(), agents=AGENTS)
    assert fetcher.fetch([0], timeout=MOMENT).values == [both("new")]


@pytest.mark.parametrize("needed_meanwhile", AGENTS)
def test_an_agent_that_is_not_needed_yet_does_not_complete_a_part_from_before_a_restart(
    join, team, needed_meanwhile
):
    rt.TrainerFetcher(join(), agents=[LEFT])
    team()[0].store("old")
    rt.TrainerFetcher(join(), agents=[needed_meanwhile])
    left, right = team()
    for handle in right, left:
        handle.store("new", number=0)
    fetcher = rt.TrainerFetcher(join(), agents=AGENTS)
    for handle in right, left:
        handle.store("new", number=0)
    assert fetcher.fetch([0], timeout=0).values == [both("new")]


def test_a_part_from_before_a_restart_is_not_completed_by_an_agent_that_replaces_another(
    join, fetcher, team
):
    for handle in team():
        handle.store("old")
        crash(handle)
    left, other = team()[0], rt.RolloutPublisher(join(), 0, 1, agent="other")
    fetcher = rt.TrainerFetcher(join(), agents=[LEFT, "other"])
    for handle in left, other:
        handle.store("new", number=0)
    assert fetcher.fetch([0], timeout=0).values == [{LEFT: "new", "other": "new"}]


def test_a_number_given_back_half_stored_is_played_afresh(fetcher, team):
    left, right = team()
    fetcher.request([0])
    requests = left.requests(timeout=PATIENCE)
    right.store("abandoned", number=next(requests))
    number = next(requests)
    for handle in (left, right):
        handle.store("fresh", number=number)
    assert fetcher.fetch([0]).values == [both("fresh")]


def test_a_restart_between_two_agents_stores_mixes_nothing(fetcher, team):
    left, right = team()
    fetcher.request([0])
    requests = left.requests(timeout=PATIENCE)
    left.store("before", number=next(requests))
    fetcher.restart()
    right.store("before", number=0)
    fetcher.request([0])
    number = next(requests)
    for handle in (left, right):
        handle.store("after", number=number)
    assert fetcher.fetch([0]).values == [both("after")]


def test_max_steps_sums_over_agents(fetcher, team):
    for handle in team():
        for _ in range(3):
            handle.store("played", steps=5)
    assert fetcher.fetch(range(3), max_steps=25).keys == [0, 1]


def test_a_fetcher_that_names_no_agents_is_told_of_them(join, team):
    for handle in team():
        handle.store("played")
    with pytest.raises(rt.ConfigMismatch) as caught:
        rt.TrainerFetcher(join()).fetch([0], timeout=MOMENT)
    assert f"agents={AGENTS!r}" in str(caught.value)


def test_a_full_budget_lets_agents_in_one_loop_reach_a_number_to_take_over(
    fetcher, team, background
):
    fetcher.configure(max_bytes=1)
    for handle in team(1, 2):
        handle.close()
    background(serve_in_one_loop, *team(0, 2), episode)
    fetcher.request([0])
    eventually(lambda: fetcher.stats()["blocked_workers"])
    assert fetcher.fetch([1], timeout=PATIENCE / 4).keys == [1]
    fetcher.finish()
