"""A program written against a release keeps working, so a line of surface.txt may only grow."""

import ast
import re
import subprocess
import sys
from pathlib import Path

from tests.release import surface

HERE = Path(__file__).parent


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert list(surface.lines()) == (HERE / "surface.txt").read_text().splitlines()


def _parameters(line):
    """The names that can be passed by position, in order, and each name's default."""
    (function,) = ast.parse(f"def f({line.partition('(')[2]}: ...").body
    arguments = function.args
    by_position = [each.arg for each in arguments.posonlyargs + arguments.args]
    defaults = dict.fromkeys(by_position)
    defaults.update(zip(by_position[::-1], arguments.defaults[::-1], strict=False))
    defaults.update(zip((a.arg for a in arguments.kwonlyargs), arguments.kw_defaults, strict=True))
    return by_position, {name: node and ast.unparse(node) for name, node in defaults.items()}


def test_every_line_of_the_first_release_still_holds_or_has_only_grown():
    present = {line.partition("(")[0]: line for line in surface.lines()}
    for old in (HERE / "surface-0.1.0.txt").read_text().splitlines():
        if (new := present[old.partition("(")[0]]) == old:
            continue
        (old_order, old_defaults), (order, defaults) = _parameters(old), _parameters(new)
        assert order[: len(old_order)] == old_order, old
        assert all(defaults[name] for name in defaults.keys() - old_defaults.keys()), old
        if old_defaults.get("run") == "'default'" and defaults["run"] == "None":
            old_defaults["run"] = "None"  # which stands for $RL_TRANSPORT_RUN, else for "default"
        assert all(default in (None, defaults[name]) for name, default in old_defaults.items()), old


def test_the_reference_has_every_public_name():
    reference = (HERE.parents[1] / "docs" / "api.md").read_text()
    words = set(re.findall(r"\w+", reference))
    for module in ("rl_transport", "rl_transport.gym", "rl_transport.torch"):
        for line in surface.module_lines(module):
            names = re.findall(r"(?:^|[.(]|, )\*{0,2}([A-Za-z_]\w*)", re.sub(r"'[^']*'", "", line))
            # Users do not make a Run or a Request themselves.
            assert set(names) - {"link", "incoming", "responder"} <= words, line


def test_importing_the_package_loads_no_heavy_library():
    heavy = "{'torch', 'gymnasium', 'sqlalchemy', 'fakeredis', 'ray'}"
    code = f"import sys, rl_transport, rl_transport.aio; print({heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
