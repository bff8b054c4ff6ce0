"""Seeing every row, for readers that choose their rows themselves."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from rl_transport._base.operations import operation
from rl_transport._objects.table.scripts import SURVEY
from rl_transport._run.client import ObjectClient
from rl_transport._run.waiting import Mutex
from rl_transport._server.names import unescape


class Row(NamedTuple):
    """The columns in which a row has a cell, and the stages that hold it or are done with it."""

    whole: frozenset[str]
    partial: frozenset[str]
    leased: frozenset[str]
    done: frozenset[str]
    returns: Mapping[str, int]
    """How often each stage's readers have released the row, or ended while they held it."""


class AllRows(dict[int, Row]):
    """What `rows()` returns. Its type tells it from a dict that was made of a batch's keys."""


@functools.lru_cache(maxsize=1024)  # most rows are alike
def _row(facts: bytes) -> Row:
    names, returns = defaultdict(set), {}
    for fact in facts.split():
        kind, _, name = fact.partition(b"=")
        names[kind].add(unescape(name))
        if kind.isdigit():
            returns[unescape(name)] = int(kind)
    whole, partial, leased, done = (frozenset(names[k]) for k in (b"whole", b"partial", b"l", b"d"))
    return Row(whole, partial, leased, done, MappingProxyType(returns))


class Survey:
    """One process's copy of what is known of each row."""

    def __init__(self, client: ObjectClient) -> None:
        self._client = client
        self._surveying = Mutex()
        self._revision = 0
        self._surveyed: dict[int, Row] = {}
        self._firsts: set[int] = set()
        """The rows at which spans are known to begin."""

    @operation
    def update(self, *, watching: bool) -> dict[int, Row]:
        with self._surveying.take():
            since, self._revision = self._revision, 0  # after a failure, start afresh
            cursor, has_more = b"", True
            while has_more:
                page = self._client.call(SURVEY, since=since, cursor=cursor, watching=watching)
                since, cursor, has_more = page.revision, page.cursor, page.has_more
                if page.is_first:
                    self._surveyed, self._firsts = {}, set()
                for line in page.lines.splitlines():
                    self._note(line)
            self._revision = since
            return AllRows(self._surveyed)

    def _note(self, line: bytes) -> None:
        first, rows, *facts = line.split(b" ", 2)
        row = int(first)
        if rows != b"gone":
            self._firsts.add(row)
            self._surveyed.update(dict.fromkeys(range(row, row + int(rows)), _row(b"".join(facts))))
            return
        # This may reach into a span that has been cut off, whose own line is then still to come.
        self._firsts.discard(row)
        while row not in self._firsts and self._surveyed.pop(row, None) is not None:
            row += 1
