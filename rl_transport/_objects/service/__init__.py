"""Request and reply, batched at the server."""

from rl_transport._objects.service import status  # noqa: F401  (registers itself)
from rl_transport._objects.service.requests import Request, Requests
from rl_transport._objects.service.service import Service

__all__ = ["Request", "Requests", "Service"]
