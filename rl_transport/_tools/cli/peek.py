"""The command that shows the structure of a stored item."""

from collections.abc import Iterator
from typing import Any

import click

from rl_transport._base.text import amount, shown
from rl_transport._run.object_status import status_type
from rl_transport._run.scripts import KINDS
from rl_transport._tools.cli.common import (
    json_option,
    observing,
    plain,
    print_json,
    run_option,
    status_of,
    url_option,
)

_OUT_OF_REACH = {
    "redis": "its bytes are missing from Redis",
    "shm": "its bytes are in shared memory that is out of reach; run peek on the writer's host",
    "cuda": "its bytes are on a GPU that is out of reach; run peek on the writer's host",
}


def _tree(node: dict[str, Any], indent: str) -> Iterator[str]:
    words = [f"{node['key']}:"] if "key" in node else []
    words += [node[field] for field in ("type", "dtype", "value") if field in node]
    if "shape" in node:
        words.append(str(tuple(node["shape"])) + " on a GPU" * bool(node.get("gpu")))
    if "bytes" in node or "length" in node:
        words.append(f"of {amount(node['bytes']) if 'bytes' in node else node['length']}")
    yield indent + " ".join(words)
    for child in node.get("children", ()):
        yield from _tree(child, f"{indent}  ")
    if rest := node.get("length", 0) - len(node.get("children", ())):
        yield f"{indent}  ... {rest} more"


def _lines(item: dict[str, Any]) -> Iterator[str]:
    noun = status_type(item["kind"]).item_noun
    yield f"{noun} {item['key']} of {item['name']!r} in run {shown(item['run'])}"
    for part in item["parts"]:
        facts = [f"{amount(part['bytes'])} via {part['via']}"]
        labels = ("worker", "version", "steps")
        facts += [f"{label} {part[label]}" for label in labels if part[label] is not None]
        yield ("" if part["name"] is None else f"{shown(part['name'])}: ") + ", ".join(facts)
        if part["structure"] is None:
            yield f"  {_OUT_OF_REACH[part['via']]}"
        else:
            yield from _tree(part["structure"], "  ")


@click.command("peek")
@click.argument("name", default="episodes")
@click.argument("key", type=int, required=False)
@url_option()
@run_option()
@click.option("--kind", type=click.Choice(sorted(KINDS)), help="If several objects have that name.")
@json_option
def run_peek(
    name: str, key: int | None, url: str | None, run_name: str, kind: str | None, as_json: bool
) -> None:
    """Show the types and shapes in a stored item, without consuming it.

    NAME is the object, by default "episodes". KEY is an episode's number, a version, a row or an
    item's key; by default it is the oldest item, or the newest weights. Nothing is unpickled. The
    exit code is 1 if there is no such item or its bytes are out of reach.
    """
    with observing(url) as observer:
        status_of(observer, run_name)
        item = observer.peek(run_name, name, key, kind=kind)
    if as_json:
        print_json(item)
    else:
        click.echo("\n".join(map(plain, _lines(item))))
    if any(part["structure"] is None for part in item["parts"]):
        raise SystemExit(1)
