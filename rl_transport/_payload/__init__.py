"""Staging, reading and freeing the bytes of every kind of object."""

from rl_transport._payload.service import Payloads
from rl_transport._run.link import Link

Link.make_service = Payloads
