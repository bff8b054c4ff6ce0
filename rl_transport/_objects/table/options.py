"""Checking the options of a take, and writing them down for choose.lua."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from rl_transport._base.arguments import integer, version_label
from rl_transport._delivery.pacing import Version
from rl_transport._objects.table.scripts import column_words
from rl_transport._server.names import word

_MAX_TOKENS = 10**10  # times the most ranks, it keeps within the digits of a stored job


class TakeOptions(NamedTuple):
    """The options of a take that its reader needs again. Names are escaped."""

    whole: bool
    pad: bool
    redo: str | None
    max_tokens: int | None
    token_columns: list[str]
    arguments: tuple[str]
    """All the options, as JSON."""


def take_options(
    *,
    version: Version,
    min_version: int | None,
    max_version: int | None,
    redo: str | None,
    columns: Iterable[str] | None,
    whole_groups: bool,
    balance: Iterable[str],
    pad: bool,
    max_tokens: int | None,
    token_columns: Iterable[str],
) -> TakeOptions:
    if version is not None and not whole_groups:
        raise ValueError("pacing counts groups, so version cannot go with whole_groups=False")
    lowest = version_label(min_version, "min_version")
    highest = version_label(max_version, "max_version")
    if lowest is not None and highest is not None and lowest > highest:
        raise ValueError(f"min_version, {lowest}, is above max_version, {highest}")
    balanced = column_words("balance", balance)
    counted = column_words("token_columns", token_columns)
    if max_tokens is not None:
        max_tokens = min(integer("max_tokens", max_tokens, 1), _MAX_TOKENS)
        if not counted:
            raise ValueError("max_tokens needs token_columns, the columns whose lengths count")
        if not set(balanced) <= set(counted):
            raise ValueError("max_tokens evens ranks out by token_columns, so leave out balance")
    options: dict[str, Any] = {
        "whole": bool(whole_groups),
        "pad": bool(pad),
        "balance": balanced,
        "columns": None if columns is None else column_words("columns", columns),
        "min_version": None if lowest is None else str(lowest),
        "max_version": None if highest is None else str(highest),
        "redo": None if redo is None else word("redo", redo),
        "max_tokens": max_tokens,
        "token_columns": counted or None,
        "can_update": callable(version) or None,
    }
    text = json.dumps({name: value for name, value in options.items() if value is not None})
    return TakeOptions(
        options["whole"], options["pad"], options["redo"], max_tokens, counted, (text,)
    )
