"""Stand-ins for the host's workers, in threads and processes of their own."""

import pytest

from rl_transport.compat import mindspeed
from rl_transport.compat.mindspeed import GRPOTransferDock
from tests.compat.mindspeed.support import StandInRay, claim, elsewhere, fill, firsts
from tests.support import eventually


def stand_in_stage(dock, consumer, source, output, count):
    """The host's loop. Returns the indexes that it has worked on."""
    seen = []
    while not dock.all_consumed(consumer):
        batch, indexes = dock.get_experience(consumer, [source], count)
        if indexes:
            dock.put_experience({output: batch[source] + 100}, indexes)
            seen += indexes
    return seen


def stand_in_workers(pipe, handle):
    """Serves as a rollout worker, and then as one that stops in the middle of two batches."""
    dock = StandInRay(handle)
    pipe.send("ready")
    pipe.recv()
    pipe.send(stand_in_stage(dock, "actor_rollout", "prompts", "responses", 2))
    pipe.recv()
    answered, half_answered = claim(dock, "actor_rollout", 2), claim(dock, "actor_rollout", 2)
    fill(dock, [*answered, half_answered[0]], "responses")
    trained, untrained = claim(dock, "actor_train", 2), claim(dock, "actor_train", 2)
    fill(dock, untrained[:1], "returns")
    pipe.send((half_answered[1], trained, untrained))
    pipe.recv()


def test_workers_split_the_rows_and_a_killed_ones_are_redone(server, run_name, spawn, background):
    mindspeed.install(server.url, run_name, heartbeat_timeout=2)
    dock = StandInRay(GRPOTransferDock.remote(16, 2))
    child = spawn(stand_in_workers, dock.handle)
    assert child.receive() == "ready"
    stages = [("actor_rollout", "prompts", "responses"), ("rule_reward", "responses", "rm_scores")]
    threads = [background(stand_in_stage, elsewhere(dock), *stage, 2) for stage in stages * 2]
    child.send()
    fill(dock, range(32), "prompts")
    seen = [thread.result() for thread in threads]
    assert sorted(child.receive() + seen[0] + seen[2]) == sorted(seen[1] + seen[3]) == [*range(32)]
    batch, _ = dock.get_experience("grpo_metrics", ["rm_scores"], indexes=range(32))
    assert firsts(batch, "rm_scores") == list(range(200, 232))

    dock.clear()
    fill(dock, range(32), "prompts")
    child.send()
    unanswered, trained, untrained = child.receive()
    while claim(dock, "actor_train", 2):
        pass
    assert dock.all_consumed("actor_train")
    assert not dock.all_consumed("actor_train", finished=True)
    child.kill()
    eventually(lambda: not dock.all_consumed("actor_train"))
    assert claim(dock, "actor_train", 2) == untrained != trained
    assert dock.all_consumed("actor_train", finished=True)
    redone = stand_in_stage(dock, "actor_rollout", "prompts", "responses", 2)
    assert len(redone) == len(set(redone)) == 30
    assert redone[-2:] == [unanswered, -2]
    assert dock.get_experience_status()["responses"].all()


@pytest.mark.parametrize("max_age", [1, 2])
def test_racing_workers_do_not_exceed_the_training_batch(max_age, background):
    dock = StandInRay(GRPOTransferDock.remote(16, 1, max_age=max_age, GBS_train=3))
    fill(dock, range(1, 16), "prompts", "responses", "rollout_completed")
    claims = [background(claim, elsewhere(dock), "actor_train", 1) for _ in range(8)]
    won = [indexes[0] for future in claims if (indexes := future.result())]
    assert len(set(won)) == len(won) == 3
