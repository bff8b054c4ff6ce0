"""Moving weights from their writer's slots into Redis."""

from rl_transport._base.interrupts import ignoring
from rl_transport._objects.weights import scripts
from rl_transport._objects.weights.host import HostStore
from rl_transport._objects.weights.manifest import checksum_of
from rl_transport._payload.payloads import Payloads
from rl_transport._payload.reader import Reader
from rl_transport._payload.record import NO_LABELS, Location, pack_record, parse_location
from rl_transport._run.client import ObjectClient, Seat
from rl_transport._run.member import Member
from rl_transport._values.codec import Frame


def move_retained(client: ObjectClient, reader: Reader, label: int) -> None:
    """A retained version must outlast the processes of its writer's host."""

    def move_all(seat: Seat) -> None:
        payloads = Payloads.of(seat.member)
        listed = client.call_from(seat, scripts.IN_SLOTS, label=label)
        for text in map(bytes.decode, listed.locations):
            if not payloads.move_if_reached(parse_location(text), client.scope):
                reader.await_move(pack_record(NO_LABELS, text))

    client.with_seat(move_all)


def before_move(member: Member, scope: str, old: Location, frame: Frame, is_asked: bool) -> None:
    """A piece from a GPU gets its checksum, and the readers of this host keep a copy."""
    if old.carrier != "cuda" and not is_asked:
        return
    checksum = checksum_of(frame.pieces())
    with member.server.briefly():
        reply = member.call(scripts.NOTE_MOVE, scope=scope, id=old.id, checksum=checksum.hex())
    if reply.status == b"ok" and is_asked:
        with ignoring(OSError):  # without room, they download it
            HostStore(member, scope).put(checksum, frame)
