import importlib.util
import json
import os
import re
import signal
from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import pyarrow.parquet as pq
import pytest

from tests.commands import ROOT
from tests.support import eventually

AGENT = ROOT / "scripts/examples/agent.py"
WORKERS = ("feeder", "agent", "generator", "tools")
STEP = re.compile(r"v(\d+): reward (\S+), (\d+) episodes, lag (\S+) to (\d+), prompts (.*)")


class Step(NamedTuple):
    reward: float
    episodes: int
    lags: tuple[int, int]
    prompts: list[int]


def start(launch, server, run_name, folder, options, trainer="{}"):
    def program(role):
        return f"python {AGENT} {role} --checkpoints {folder} {options}"

    roles = [word for role in WORKERS for word in ("--role", f"{role}={program(role)}")]
    place = "--url", server.url, "--run", run_name
    return launch(
        "rl-transport", "launch", *place, "--trainer", trainer.format(program("trainer")), *roles
    )


def steps_in(output):
    """Those that count: a resumed trainer takes the steps after its checkpoint again."""
    steps = {}
    for line in output.splitlines():
        if resumed := re.search(r"starting at v(\d+)", line):
            steps = {version: step for version, step in steps.items() if version <= int(resumed[1])}
        elif found := STEP.search(line):
            version, reward, episodes, least, most, prompts = map(json.loads, found.groups())
            steps[version] = Step(reward, episodes, (least, most), prompts)
    return list(steps.values())


def check_accounts(steps, folder, prompts):
    """Returns the size of each trained group, and the reason for each dropped one."""
    rows = pq.read_table(folder / "episodes.parquet").to_pylist()
    trained = [row for row in rows if not row["_dropped"]]
    dropped = [(row["_group"], row["_dropped"]) for row in rows if row["_dropped"]]
    in_steps = [prompt for step in steps for prompt in step.prompts]
    assert sorted(in_steps + [group for group, _ in dropped]) == list(range(prompts))
    assert all(0 <= lag <= 2 for step in steps for lag in step.lags)
    assert len({row["_key"] for row in trained}) == len(trained)
    sizes = Counter(row["_group"] for row in trained)
    for version, step in enumerate(steps):
        assert sum(sizes[prompt] for prompt in step.prompts) == step.episodes
        lags = [version - row["_version"] for row in trained if row["_group"] in step.prompts]
        assert (min(lags), max(lags)) == step.lags
    return sizes, dict(dropped)


def test_a_short_job(launch, server, run_name, tmp_path):
    options = "--prompts 8 --groups-per-step 2 --broken-every 5 --hang-chance 0 --tool-timeout 60"
    job = start(launch, server, run_name, tmp_path, options)
    job.until("v4:")
    eventually((tmp_path / "episodes.parquet/part-00000001.parquet").exists)
    job.process.terminate()  # spares the time that the launcher gives the services to leave

    sizes, dropped = check_accounts(steps_in(job.output), tmp_path, 8)
    assert dropped == {4: "failed"} and set(sizes.values()) == {8}


def kill(job, role):
    def processes():
        lines = {pid: Path(f"/proc/{pid}/cmdline").read_text().split("\0") for pid in job.family()}
        return [pid for pid, words in lines.items() if words[1:3] == [str(AGENT), role]]

    (pid,) = eventually(processes)
    os.kill(pid, signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_each_role_is_killed_in_turn(launch, server, run_name, tmp_path):
    """The trainer is killed twice: once it restarts among the old workers, and once with them."""
    job = start(launch, server, run_name, tmp_path, "", trainer='sh -c "{0} || {0}"')
    for version, role in zip((2, 5, 8, 11, 17), (*WORKERS, "trainer"), strict=True):
        job.until(f"v{version}:")
        kill(job, role)
    job.until("v23:")
    kill(job, "trainer")
    assert job.process.wait(60) != 0
    eventually(lambda: not job.family())
    output = job.output + start(launch, server, run_name, tmp_path, "").ends()

    steps = steps_in(output)
    sizes, dropped = check_accounts(steps, tmp_path, 480)
    assert output.count("starting at") == 3
    assert set(dropped.values()) == {"failed"} and {99, 199, 299, 399} <= set(dropped)
    assert len(dropped) < 48 and len(set(sizes.values())) > 1
    first, last = (fmean(step.reward for step in some) for some in (steps[:3], steps[-5:]))
    assert last > first + 0.2
    print(f"reward {first:.2f} to {last:.2f}; sizes {Counter(sizes.values())}; dropped {dropped}")
    if importlib.util.find_spec("pandas"):
        frame = importlib.import_module("pandas").read_parquet(tmp_path / "episodes.parquet")
        assert frame[frame["_dropped"] == ""].groupby("_group").size().to_dict() == sizes
        print(f"pandas has found {sizes.total()} trained rows")
