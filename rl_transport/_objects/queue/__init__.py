"""Durable queues on Redis Streams."""

from rl_transport._objects.queue import status  # noqa: F401  (registers itself)
from rl_transport._objects.queue.queue import Queue

__all__ = ["Queue"]
