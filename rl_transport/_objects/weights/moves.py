"""What weights do when one of their payloads is moved from its writer's slot into Redis."""

from rl_transport._base.interrupts import ignoring
from rl_transport._objects.weights.host import HostStore
from rl_transport._objects.weights.manifest import checksum_of
from rl_transport._payload.record import Location
from rl_transport._run.member import Member
from rl_transport._run.scripts import Scripts
from rl_transport._values.codec import Frame

# Not declared with the other scripts, because their module imports this one.
_NOTE_MOVE = Scripts("weights").repeatable("note_move", "id checksum")


def before_move(member: Member, scope: str, old: Location, frame: Frame, is_asked: bool) -> None:
    """A piece from a GPU gets its checksum, and the readers of this host keep a copy."""
    if old.carrier != "cuda" and not is_asked:
        return
    checksum = checksum_of(frame.host_buffers())
    with member.server.briefly():
        reply = member.call(_NOTE_MOVE, scope=scope, id=old.id, checksum=checksum.hex())
    if reply.status == b"ok" and is_asked:
        with ignoring(OSError):  # without room, they download it
            HostStore(member, scope).put(checksum, frame)
