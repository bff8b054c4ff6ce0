"""No script does more than about one page of work, however large the call or the object is.

Redis serves nobody else while a script runs. The work is counted and not timed, so the outcome
does not depend on the machine.
"""

import re

import pytest

import rl_transport as rt
from rl_transport._server.connection import Connection
from scripts.benchmarks.long_calls import WORKLOADS, Site
from scripts.benchmarks.long_calls.catalogue import all_scripts, unused_files
from tests.scale import meter

# More than ten times the usual batch of at most a thousand.
LARGE = {"size": 16_000, "stored": 24_000}
SMALL = {"size": 1_100, "stored": 1_100}

# One command for each item of a call breaks the first bound, and reading all that is stored in one
# command breaks the third.
BOUNDS = {"commands": 15_000, "arguments": 60_000, "results": 23_000, "bytes": 24 * 2**20}

OUT_OF_REACH = {
    "payload.ask_reach": "only a writer with a GPU runs it",
    "payload.answer_reach": "only a reader with a GPU runs it",
    "run.resolve": "it runs only after a lost reply, and has no loop",
    "run.upgrade": "it runs only on a run of format 1, and each of its loops has a fixed limit",
}


def excesses(costs):
    return [
        f"{script}: {cost[measure]:,} {measure}"
        for script, cost in sorted(costs.items())
        for measure, bound in BOUNDS.items()
        if cost[measure] > bound
    ]


@pytest.fixture
def server(start_redis, monkeypatch):
    """A long script should fail these tests by its count, and not by making the server BUSY."""
    meter.install(monkeypatch)
    return start_redis("--busy-reply-threshold", 600_000)


def costs_of(server, name, sizes):
    server.client.flushall()
    Site(server.url, **sizes).play(name)
    return meter.read(server.client)


# The others take several minutes at this size. They all run at the small size, in the next test.
USUAL = (
    *("episodes_fetch_shuffled", "weights_lowered_keep", "envs_many_ids"),
    *("run_many_members", "run_object_is_rescued_and_deleted", "trajectories_evicted_and_cleared"),
    *("queue_get_release_ack", "queue_paced_get"),
    *("replay_prioritized", "replay_lowered_limit"),
    *("table_token_budget", "table_redo"),
)


@pytest.mark.parametrize(
    "name",
    [*USUAL, *(pytest.param(n, marks=pytest.mark.slow) for n in WORKLOADS if n not in USUAL)],
)
def test_no_script_does_more_than_a_page_of_work(server, name, monkeypatch):
    longest = 0

    def send(wire, data, send=Connection.send):
        nonlocal longest
        if count := re.match(rb"\*(\d+)\r\n", bytes(data[:12])):
            longest = max(longest, int(count[1]))
        send(wire, data)

    monkeypatch.setattr(Connection, "send", send)
    assert excesses(costs_of(server, name, LARGE)) == []
    assert 0 < longest < 3999  # the limit of ElastiCache Serverless


@pytest.mark.timeout(600)
def test_every_script_has_a_workload(server):
    ran = {script for name in WORKLOADS for script in costs_of(server, name, SMALL)}
    scripts = all_scripts()
    # A script that is made on first use is not found unless it has run, but its file is.
    known = {script.name for script in scripts} | unused_files(scripts)
    assert known - ran == set(OUT_OF_REACH)


def test_a_dead_letter_does_not_make_later_acks_costly(server, join):
    queue = rt.Queue(join(), "queue", max_attempts=1)
    queue.put_many(range(1001))

    def commands_of_an_ack():
        batch = queue.get(500, timeout=20)
        meter.read(server.client)
        batch.ack()
        costs = meter.read(server.client)
        return sum(cost["commands"] for name, cost in costs.items() if name != "run/beat")

    without = commands_of_an_ack()
    queue.get(timeout=20).release()
    assert queue.stats()["dead_letters"] == 1
    assert 0 < commands_of_an_ack() <= 2 * without


LOOPS = {
    "commands": "for i = 1, math.min(n, 16000) do redis.call('PING') end",
    "arguments": "for i = 1, n, 100 do redis.call('SADD', 'set', unpack(ids, 1, 300)) end",
    "results": "redis.call('LRANGE', 'list', 0, n - 1)",
    "bytes": "redis.call('SET', 'text', string.rep('x', 2000 * n))",
}


@pytest.mark.parametrize("measure", LOOPS)
def test_the_meter_tells_an_unbounded_loop_from_a_paged_one(server, measure):
    server.client.rpush("list", *range(LARGE["stored"]))

    def judge(length):
        source = f"local n, ids = {length}, {{}} for i = 1, 300 do ids[i] = i end {LOOPS[measure]}"
        server.client.eval(meter.wrapped(source.encode(), "loop"), 0)
        return excesses(meter.read(server.client))

    (line,) = judge(LARGE["stored"])
    assert line.endswith(measure)
    assert judge(1000) == []
