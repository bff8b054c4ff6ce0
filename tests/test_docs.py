"""Every ```python block in the documentation is a whole program. Fragments are marked ```py."""

import re
import sys
import textwrap

import pytest

from tests.commands import ROOT, launch

__all__ = ["launch"]

BLOCK = re.compile(r"^ *```python\b[^\n]*\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
# tests/libraries runs the programs that import one of these.
HEAVY = re.compile(r"^(from|import) (stable_baselines3|pettingzoo|torchrl|trl|jax)\b", re.MULTILINE)


def programs_on(page):
    return [textwrap.dedent(block) for block in BLOCK.findall(page.read_text())]


def programs():
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]:
        for index, program in enumerate(programs_on(page), 1):
            if not HEAVY.search(program):
                yield pytest.param(program, id=f"{page.name}-{index}")


def test_the_documentation_has_programs():
    assert list(programs())


def anchors_on(page):
    prose = re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]:
        for path, anchor in re.findall(r"\]\(([\w/.-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_on(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


@pytest.mark.parametrize("program", list(programs()))
def test_a_block_runs_by_itself(program, launch, start_redis, tmp_path):
    path = tmp_path / "example.py"
    path.write_text(program)
    command = launch(sys.executable, path, RL_TRANSPORT_URL=start_redis().url)
    command.ends()
    assert "Traceback" not in command.errors


def test_the_tutorials_job_learns_the_same_as_its_loop(launch, start_redis, tmp_path):
    """Its two hosts are two directories of shared memory."""
    text = (ROOT / "docs" / "tutorial.md").read_text()
    sources = re.findall(r"^```py(?:thon)?\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    for name, source in zip(("cartpole", "train", "roll_out"), sources, strict=True):
        (tmp_path / f"{name}.py").write_text(source)
    expected = launch(sys.executable, tmp_path / "cartpole.py").ends().splitlines()
    first, *_, last = (float(line.split()[-1]) for line in expected)
    assert last > 2 * first

    where = {"RL_TRANSPORT_URL": start_redis().url, "RL_TRANSPORT_RUN": "cartpole"}
    (tmp_path / "other").mkdir()
    on_head, on_other = re.findall(r"^rl-transport launch --num-workers.*", text, re.MULTILINE)
    other = launch(
        "sh",
        "-c",
        f"cd {tmp_path} && {on_other}",
        RL_TRANSPORT_SHM_DIR=str(tmp_path / "other"),
        **where,
    )
    head = launch("sh", "-c", f"cd {tmp_path} && {on_head}", **where)
    assert head.ends().splitlines() == [f"[trainer] {line}" for line in expected]
    other.ends()


def test_the_readmes_job_runs_by_its_command(launch, tmp_path):
    text = (ROOT / "README.md").read_text()
    (tmp_path / "job.py").write_text(re.search(r"```py\n(.*?)```", text, re.DOTALL)[1])
    (line,) = re.findall(r"^rl-transport launch .*", text, re.MULTILINE)
    command = launch("sh", "-c", f"cd {tmp_path} && {line}")
    assert command.ends().startswith("[trainer] trained: [")
    assert "Traceback" not in command.errors and "restart" not in command.errors
