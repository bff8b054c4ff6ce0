"""A replay buffer's part of a run's status."""

from rl_transport._delivery.status import BufferStatus


class ReplayStatus(BufferStatus, kind="replay"):
    """Differs from any buffer's only in its name."""

    noun = "replay buffer"
