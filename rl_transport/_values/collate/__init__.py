"""Turning a list of like values into one value of arrays."""

from rl_transport._values.collate.leaves import stack, unstack
from rl_transport._values.collate.packing import Packed, pack
from rl_transport._values.collate.padding import collate

__all__ = ["Packed", "collate", "pack", "stack", "unstack"]
