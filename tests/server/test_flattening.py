"""Flattened Lua does what its statements do one after the other, with far fewer functions."""

import re

import pytest

from rl_transport._server.flattening import flattened
from scripts.benchmarks.long_calls.catalogue import all_scripts

STATEMENTS = [
    "local OBJECT = 'queue:'\n",
    "local LOW, HIGH = -1, 7\n",
    "local WORD = 'twice(HIGH)'\n",
    "local PREFIX = string.upper('run:')\n",
    "local KEY = PREFIX .. 'key'\n",
    "local calls\n",
    "local function twice(x) return 2 * x end\n",
    "local function both(a, b) return b, a end\n",
    "local function or_low(a, b, c) return c or LOW end\n",
    "local function note() calls = (calls or 0) + 1 end\n",
    "local function sum_to(n)\n  if n == 0 then return 0 end\n  return n + sum_to(n - 1)\nend\n",
    "local function last(...) return (select(select('#', ...), ...)) end\n",
    "local function descending(a, b) return a > b end\n",
    "local function size() return 1 end\n",
    "local function with(size) return size() end\n",
    "local function rep() return 0 end\n",
    "local early = twice(HIGH)\n",
]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return {early, 5 - LOW, -LOW, #KEY}", [14, 6, 1, 7]),
        ("return {WORD, KEY, OBJECT, 'LOW'}", [b"twice(HIGH)", b"RUN:key", b"queue:", b"LOW"]),
        ("return {both(both(1, 2))}", [1, 2]),
        ("return {or_low(1), or_low(0, both(8, 9)), twice(1, 2, 3)}", [-1, 8, 2]),
        ("return {select('#', note()), note() or calls}", [0, 2]),
        ("return {sum_to(4), last(1, 2, 3)}", [10, 3]),
        ("local list = {1, 3, 2} table.sort(list, descending) return list", [3, 2, 1]),
        ("return {size(), with(function() return 5 end)}", [1, 5]),
        ("local text = 'a' return {rep(), text:rep(2), string.rep(text, 3)}", [0, b"aa", b"aaa"]),
        ("local function twice(x) return x end return {twice(4), early}", [4, 14]),
    ],
)
def test_a_flattened_script_gives_the_same_results(server, body, expected):
    assert server.client.eval("".join(STATEMENTS) + body, 0) == expected
    assert server.client.eval(flattened(STATEMENTS, body), 0) == expected


def test_two_modules_may_not_define_one_name():
    with pytest.raises(AssertionError, match="calls"):
        flattened([*STATEMENTS, "local calls = 0\n"], "")


def test_each_common_script_loads_and_defines_few_functions(server):
    sources = {each.common.name: each.common.source for each in all_scripts() if each.common}
    assert len(sources) > 10
    for name, source in sources.items():
        server.client.script_load(source)
        assert len(re.findall(rb"\bfunction\b", source)) <= 15, name
