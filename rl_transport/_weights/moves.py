"""What happens to a piece when it is moved from its writer's slot into Redis."""

import contextlib

from rl_transport._codec import Frame
from rl_transport._payload.record import Location
from rl_transport._run.member import Member
from rl_transport._weights import scripts
from rl_transport._weights.host import HostStore
from rl_transport._weights.manifest import checksum_of


def before_move(member: Member, scope: str, old: Location, frame: Frame, is_asked: bool) -> None:
    """A piece from a GPU gets its checksum, and the readers of this host keep a copy."""
    if old.carrier != "cuda" and not is_asked:
        return
    checksum, deadline = checksum_of(frame.pieces()), member.server.short_deadline()
    named = {"id": old.id, "checksum": checksum.hex()}
    reply = member.call(scripts.NOTE_MOVE, scope=scope, deadline=deadline, **named)  # type: ignore[arg-type]
    if reply.status == b"ok" and is_asked:
        with contextlib.suppress(OSError):  # without room, they download it
            HostStore(member, scope).put(checksum, frame)
