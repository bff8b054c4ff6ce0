"""Queues and buffers to files and databases, and back. docs/format.md has the format."""

from rl_transport._tools.archive.loading import load
from rl_transport._tools.archive.saving import archive

__all__ = ["archive", "load"]
