"""A trajectory buffer's part of a run's status."""

from rl_transport._delivery.status import BufferStatus
from rl_transport._objects.trajectories.layout import Layout
from rl_transport._run.member import Member
from rl_transport._run.object_status import Preview
from rl_transport._values.codec.sketch import StandIn


class TrajectoriesStatus(BufferStatus, kind="trajectories"):
    """All its steps have one structure, so `peek` is given the layout in place of a record."""

    noun = "trajectory buffer"
    item_noun = "step"

    @staticmethod
    def preview(member: Member, record: bytes) -> Preview:
        layout, leaves = Layout(record), {}
        for index, field in enumerate(layout.fields):
            details = {"dtype": field.dtype, "shape": list(field.shape)}
            leaves[index] = StandIn("Tensor" if field.is_tensor else "ndarray", details)
        return Preview("redis", layout.step_bytes, layout.nested(leaves))
