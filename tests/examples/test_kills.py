"""Each example is killed whole ten times, and started again with the same command.

traced.py records which weights made the data of every training step.
$KILL_SEED picks other moments.
"""

import contextlib
import itertools
import json
import os
import random
import re
import shlex
import signal
import sys
import time
from typing import NamedTuple

import pytest

from scripts.examples import grpo
from tests.commands import ROOT
from tests.examples import tiny_model
from tests.support import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

PYTHON = [sys.executable]
TORCHRUN = [*PYTHON, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
PROMPTS = 200
GOALS = {"ppo_cartpole": 475, "apex_dqn": 150}


class Example(NamedTuple):
    runner: list
    trainer: str
    roles: list
    options: str
    """They give the job more checkpoints than the killed starts can reach."""


EXAMPLES = {
    "ppo_cartpole": Example(PYTHON, "trainer", ["worker:2"], "--checkpoint-every 2"),
    "apex_dqn": Example(
        PYTHON,
        "learner",
        ["actor:2"],
        f"--checkpoint-every 200 --evaluate-every 2000 --min-steps 500 --goal {GOALS['apex_dqn']}",
    ),
    "grpo": Example(
        [*TORCHRUN, "--nproc-per-node", "2"],
        "trainer",
        ["feeder", "rollout", "reward"],
        f"--checkpoint-every 3 --prompts {PROMPTS} --learning-rate 1e-3 --via redis",
    ),
}


class Moment(NamedTuple):
    """`delay` seconds after a start's `count`th record of a kind.

    The trainer does not get past `hold`, so that no job ends early on a fast machine.
    """

    kind: str
    count: int
    delay: float
    hold: str


def moments(seed):
    """Three come before the first checkpoint, and the other seven after it."""
    chance = random.Random(seed)

    def while_starting():
        return Moment("publishing", 0, chance.uniform(0.1, 5), "saving 1")

    def after(kind, count, hold):
        return Moment(kind, count, chance.uniform(0, 0.2), hold)

    early = [while_starting(), after("publishing", 2, "saving 1"), after("saving", 1, "saving 1")]
    late = [
        while_starting(),
        after("publishing", 1, "saving 1"),
        after("saving", 1, "saving 1"),  # all is written, but does not count yet
        after("saved", 1, "saved 1"),  # it counts, but has no commit or snapshot yet
        Moment("saved", 1, chance.uniform(0, 0.02), "saving 2"),
        after("publishing", chance.randint(3, 4), "saving 2"),
    ]
    for group in early, late:
        chance.shuffle(group)
    return [*early, after("saving", 2, "saving 2"), *late]


class Job:
    """One example, with the checkpoints and the records of all its starts."""

    def __init__(self, name, launch, directory):
        example, self._launch, self.starts = EXAMPLES[name], launch, []
        options = [*example.options.split(), "--checkpoints", str(directory / "saved")]
        if name == "grpo":
            tiny_model.pretrain(directory / "model.pt")
            options += ["--model", str(directory / "model.pt")]

        def command(runner, role):
            return shlex.join([*runner, "-m", "tests.examples.traced", name, role, *options])

        self._words = ["--run", name, "--trainer", command(example.runner, example.trainer)]
        for role in example.roles:
            self._words += ["--role", f"{role}={command(PYTHON, role.partition(':')[0])}"]
        self._trace = directory / "trace"
        self._trace.touch()

    def records(self, kind, **fields):
        lines = self._trace.read_text().split("\n")[:-1]
        found = (json.loads(line) for line in lines if f'"kind": "{kind}"' in line)
        return [each for each in found if fields.items() <= each.items()]

    def start(self, url, **environment):
        environment |= {"TRACE": str(self._trace), "TRACE_START": str(len(self.starts))}
        words = [*PYTHON, "-m", "rl_transport", "launch", "--url", url, *self._words]
        self.starts.append(self._launch(*words, PYTHONPATH=str(ROOT), **environment))
        return self.starts[-1]

    def start_and_kill(self, url, moment, **environment):
        number, command = len(self.starts), self.start(url, TRACE_HOLD=moment.hold, **environment)

        def has_come():
            assert command.process.poll() is None, command.output + command.errors
            return len(self.records(moment.kind, start=number, rank=0)) >= moment.count

        eventually(has_come, 300)
        time.sleep(moment.delay)
        # All are stopped first, so that none can react to the death of another.
        while family := command.family():
            for sign in signal.SIGSTOP, signal.SIGKILL:
                for pid in family:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, sign)
        assert command.process.wait() == -signal.SIGKILL
        assert "Traceback" not in command.output + command.errors


class Audit:
    """Works out from the records which weights each start has abandoned."""

    def __init__(self, job):
        self.job, self.resumed_from = job, {}
        for each in job.records("publishing"):
            self.resumed_from.setdefault(each["start"], each["version"])

    def is_abandoned(self, start, version, by=sys.maxsize):
        """Whether a later start, up to `by`, has gone back to before this version."""
        return any(start < later <= by and at < version for later, at in self.resumed_from.items())

    def wrongly_trained(self):
        return [
            (step["start"], origin)
            for step in self.job.records("trained")
            for origin in step["origins"]
            if origin[0] < 0 or self.is_abandoned(*origin, by=step["start"])
        ]

    def check_resumes(self):
        """No checkpoint is passed over, and each has the weights that its label had before."""
        digests = {}
        for each in self.job.records("publishing"):
            if not self.is_abandoned(each["start"], each["version"]):
                known = digests.setdefault((each["rank"], each["version"]), each["digest"])
                assert known == each["digest"], each
        starts = sorted(self.resumed_from)
        for earlier, later in itertools.pairwise(starts):
            if self.job.records("saved", start=earlier):
                assert self.resumed_from[later] > self.resumed_from[earlier]

    def final_rows(self):
        """A step that begins with one version makes the next."""
        steps = self.job.records("trained")
        kept = (step for step in steps if not self.is_abandoned(step["start"], step["version"] + 1))
        return sorted(row for step in kept for row in step["rows"])


def check_prompts(audit, output):
    size, rows = grpo.Options.group_size, audit.final_rows()
    trained = sorted({row // size for row in rows})
    assert rows == [prompt * size + place for prompt in trained for place in range(size)]
    dropped = {int(prompt) for prompt in re.findall(r"dropped prompt (\d+)", output)}
    assert {*trained, *dropped} == set(range(PROMPTS)) and len(trained) > PROMPTS / 2
    rewards = [float(each) for each in re.findall(r"held-out reward (\S+)", output)]
    assert rewards[-1] > rewards[0] + 0.2
    print(f"{len(trained)} prompts trained once; held-out reward {rewards[0]} to {rewards[-1]}")


@pytest.mark.parametrize("servers", ["kept", "new"])
@pytest.mark.parametrize("name", EXAMPLES)
def test_it_reaches_its_goal_though_killed_ten_times(name, servers, launch, start_redis, tmp_path):
    job, server = Job(name, launch, tmp_path), start_redis()
    for moment in moments(f"{name} {servers} {os.environ.get('KILL_SEED', 0)}"):
        job.start_and_kill(server.url, moment)
        if servers == "new":
            server.kill()
            server = start_redis()
    (last := job.start(server.url)).process.wait(600)
    output = last.ends()

    audit = Audit(job)
    assert audit.wrongly_trained() == []
    audit.check_resumes()
    if name == "grpo":
        check_prompts(audit, "".join(start.output for start in job.starts))
    else:
        print("mean return", mean := float(re.findall(r"mean return (\S+)", output)[-1]))
        assert mean >= GOALS[name]
    played = {tuple(each["origin"]) for each in job.records("played")}
    abandoned = [origin for origin in played if audit.is_abandoned(*origin)]
    print(f"resumed from {audit.resumed_from}; {len(abandoned)} abandoned versions had played")
    assert len(abandoned) >= 3 and len(set(audit.resumed_from.values())) >= 4
    if name == "apex_dqn":
        steps = job.records("trained", start=10)
        assert any(start < 10 for step in steps for start, _ in step["origins"]), "no snapshot"


def test_the_audit_finds_a_learner_that_keeps_abandoned_steps(launch, server, tmp_path):
    job = Job("apex_dqn", launch, tmp_path)
    for _ in range(2):
        job.start_and_kill(server.url, Moment("saving", 1, 0, "saving 1"), TRACE_KEEP_STEPS="1")
    found = Audit(job).wrongly_trained()
    assert found and all((start, origin[0]) == (1, 0) for start, origin in found)
