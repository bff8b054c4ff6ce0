"""How much of the server's memory weights need, and how they can do with less."""

from typing import Any


def room_needed(entry: dict[str, Any]) -> int:
    """For weights as `Run.status()` lists them."""
    newest = entry["versions"][-1]["bytes"] if entry["versions"] else 0
    count = entry["settings"]["keep"] + 1 + entry["stats"].get("retained", 0)
    return int(max(entry["stats"]["bytes"], count * newest))


def advice_on_room(stats: dict[str, Any], settings: dict[str, Any]) -> str:
    keep, retained = settings["keep"], stats.get("retained", 0)
    ways = [f"lower keep from {keep}"] if keep > 1 else []
    ways += [f"release some of the {retained} retained versions"] if retained else []
    ways += [] if settings.get("delta") else ["set delta=True"]
    return (
        "Weights need room for up to keep + 1 whole versions, and one more for each that is "
        f"retained or open{'; to need less, ' if ways else ''}{' or '.join(ways)}"
    )
