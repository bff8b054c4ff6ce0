import configparser
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NEEDED = "torch cuda.bindings numpy msgpack redis hiredis greenlet xxhash zstandard pytest".split()  # noqa: SIM905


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
    assert f"lacks {', '.join(NEEDED).replace('.', '-')}." in result.stderr


def test_the_check_asks_for_every_dependency_that_its_tests_load():
    """The others are made impossible to import."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    required = re.findall(r"^\w+", setup["options"]["install_requires"], re.MULTILINE)
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({set(required) - set(NEEDED)}));"
        "import pytest; sys.exit(pytest.main('tests/cuda -m gpu --collect-only -q'.split()))"
    )
    result = run(sys.executable, "-c", program, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
def test_the_benchmark_s_logic_runs_on_the_stand_in(machine):
    options = ["--megabytes", "1", "2", "--models", "1", "--seconds", "0", "--rounds", "1"]
    result = run(
        sys.executable, "-m", "tests.cuda.rehearsal", *options, STAND_IN_MEMORY=machine.memory
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("stand-in, ")
    assert result.stdout.count("\ntorch Queue ") == 3
    assert re.findall(r"goal: (.*) on an H100; here [\d.]+ x", result.stdout) == [
        "rl_transport at 20 x host round trip",
        "rl_transport copy=False at 0.5 x bare copy",
    ]
