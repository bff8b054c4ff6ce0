"""One sentence on why a run is idle, put together from the clauses that its objects give."""

from rl_transport._base.text import shown
from rl_transport._run.conditions import Data, is_launcher, is_present, last_ending, shortened
from rl_transport._run.object_status import STATUS_TYPES, ObjectStatus, Topic, objects_in

_MOST_WAITS = 2


def diagnose(status: Data) -> str:
    objects = objects_in(status)
    present = list(filter(is_present, status["members"]))
    if all(map(is_launcher, present)):
        nobody = f"no process is connected{' but the launcher' * bool(present)}"
        endings = [*last_ending(status), *map(_loss, status["losses"])]
        return "; ".join([nobody, *endings, *_stored_items(objects)])
    clauses = [clause for each in objects for clause in each.clauses()]
    clauses += [clause for kind in STATUS_TYPES.values() for clause in kind.run_clauses(status)]
    clauses.sort(key=lambda clause: clause[0])
    waits = dict.fromkeys(text for topic, text in clauses if topic <= Topic.READERS_WAIT)
    troubles = [text for topic, text in clauses if Topic.READERS_WAIT < topic < Topic.IDLE]
    troubles += map(_loss, status["losses"])
    idle = [text for topic, text in clauses if topic == Topic.IDLE]
    return "; ".join([*waits][:_MOST_WAITS] + troubles or idle or _without_waits(objects))


def _loss(loss: Data) -> str:
    cause = shortened(loss["cause"].strip().partition("\n")[0])
    role = shown(loss["role"])
    return f"{loss['lost']} of {loss['of']} in the role {role} failed for good ({cause})"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _without_waits(objects: list[ObjectStatus]) -> list[str]:
    finished = [each for each in objects if each.stats.get("finished")]
    state = f"{finished[0].who_finishes()} has finished" if finished else "nobody is waiting"
    return [state, *_stored_items(objects)]


def _stored_items(objects: list[ObjectStatus]) -> list[str]:
    items = sum(each.stats["items"] for each in objects if each.stores_items)
    return [f"{counted(items, 'item')} {'is' if items == 1 else 'are'} stored"] if items else []
