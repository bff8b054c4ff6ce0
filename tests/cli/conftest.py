import shlex

import pytest

from tests.cli.support import python
from tests.commands import launch

__all__ = ["launch"]


@pytest.fixture
def job(launch, tmp_path):
    """Starts `rl-transport launch` with Python code. `roles` maps NAME[:COUNT] to more code."""

    def start(*options, trainer=None, worker=None, roles=None, **environment):
        words = ["--trainer", shlex.join(python(trainer))] if trainer else []
        for name, code in (roles or {}).items():
            words += ["--role", f"{name}={shlex.join(python(code))}"]
        words += ["--", *python(worker)] if worker else []
        environment = {"XDG_STATE_HOME": str(tmp_path / "state"), **environment}
        return launch("rl-transport", "launch", *options, *words, **environment)

    return start
