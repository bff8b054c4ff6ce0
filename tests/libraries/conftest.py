"""Tests with heavy libraries. `scripts/test --libraries` installs them and runs these."""

import sys

import pytest

from tests.commands import ROOT, launch
from tests.test_docs import HEAVY, programs_on

__all__ = ["launch"]

collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def run_page(launch, start_redis, tmp_path):
    """Runs a program on a page of docs/ that needs these libraries, and returns its output.

    It is the first that has the text `containing`, and runs in `tmp_path`.
    """

    def run(name, containing=""):
        programs = filter(HEAVY.search, programs_on(ROOT / "docs" / name))
        program = next(each for each in programs if containing in each)
        (tmp_path / "example.py").write_text(program)
        words = "env", "--chdir", tmp_path, sys.executable, "example.py"
        command = launch(*words, RL_TRANSPORT_URL=start_redis().url)
        output = command.ends()
        assert "Traceback" not in command.errors
        return output

    return run
