import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, **environment):
    environment = {**os.environ, **environment}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_without_a_gpu_the_check_fails_with_one_line():
    result = run("scripts/gpu-check", PYTHON=sys.executable, CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, result.stdout) == (2, "")
    assert re.fullmatch(r"gpu-check cannot run: torch \S+ finds no NVIDIA GPU\.\n", result.stderr)


def test_the_check_names_the_packages_that_are_missing(tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    result = run("scripts/gpu-check", PYTHON=str(tmp_path / "bin/python"))
    assert result.returncode == 2
    assert (
        "lacks torch, cuda-bindings, numpy, msgpack, redis, hiredis, xxhash, zstandard, pytest."
        in result.stderr
    )


@pytest.mark.slow
def test_the_benchmark_s_logic_runs_on_the_stand_in(machine):
    options = ["--megabytes", "1", "2", "--seconds", "0", "--rounds", "1"]
    result = run(
        sys.executable, "-m", "tests.cuda.rehearsal", *options, STAND_IN_MEMORY=machine.memory
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("stand-in, ")
    assert result.stdout.count("\ntorch Queue ") == 2
    assert re.findall(r"goal: (.*) on an H100; here [\d.]+ x", result.stdout) == [
        "rl_transport at 20 x host round trip",
        "rl_transport copy=False at 0.5 x bare copy",
    ]
