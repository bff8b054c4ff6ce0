"""Turning a list of like values into one value of arrays."""

from rl_transport._collate.leaves import stack
from rl_transport._collate.packing import Packed, pack
from rl_transport._collate.padding import collate

__all__ = ["Packed", "collate", "pack", "stack"]
