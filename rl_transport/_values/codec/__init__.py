"""Values to frames and back. docs/format.md describes the bytes."""

from rl_transport._values.codec.decoder import decode, loads
from rl_transport._values.codec.encoder import dumps, encode, encode_joined
from rl_transport._values.codec.frame import Bytes, Frame
from rl_transport._values.codec.registry import register_type

__all__ = ["Bytes", "Frame", "decode", "dumps", "encode", "encode_joined", "loads", "register_type"]
