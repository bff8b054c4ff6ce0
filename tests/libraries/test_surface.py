"""The integrations' public names, which only this environment can import."""

from pathlib import Path

from tests.release.surface import module_lines


def test_the_public_names_and_signatures_are_the_pinned_ones():
    modules = "rl_transport.sb3", "rl_transport.torchrl", "rl_transport.trl"
    found = [f"{module}: {line}" for module in modules for line in module_lines(module)]
    assert found == Path(__file__).with_name("surface.txt").read_text().splitlines()
