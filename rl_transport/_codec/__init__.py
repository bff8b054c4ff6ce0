"""Values to frames and back. docs/format.md describes the bytes."""

from rl_transport._codec.decoder import decode
from rl_transport._codec.encoder import encode, encode_joined
from rl_transport._codec.frame import Bytes, Frame
from rl_transport._codec.registry import register_type
from rl_transport._codec.whole import dumps, loads

__all__ = ["Bytes", "Frame", "decode", "dumps", "encode", "encode_joined", "loads", "register_type"]
