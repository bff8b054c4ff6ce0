"""A program written against a release keeps working, so a line of surface.txt may only grow."""

import re
import subprocess
import sys
from pathlib import Path

from tests.release import surface

HERE = Path(__file__).parent


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert list(surface.lines()) == (HERE / "surface.txt").read_text().splitlines()


def test_the_reference_has_every_public_name():
    reference = (HERE.parents[1] / "docs" / "api.md").read_text()
    words = set(re.findall(r"\w+", reference))
    for module in ("rl_transport", "rl_transport.gym", "rl_transport.torch"):
        for line in surface.module_lines(module):
            names = re.findall(r"(?:^|[.(]|, )\*{0,2}([A-Za-z_]\w*)", re.sub(r"'[^']*'", "", line))
            assert set(names) - {"link"} <= words, line  # a Run comes from connect


def test_importing_the_package_loads_no_heavy_library():
    heavy = "{'torch', 'gymnasium', 'sqlalchemy', 'fakeredis', 'ray'}"
    code = f"import sys, rl_transport, rl_transport.aio; print({heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
