"""Copying weights into existing memory: all of them or, if any does not fit, none."""

from rl_transport._objects.weights.fill.misfits import Misfit, Torn
from rl_transport._objects.weights.fill.placing import device_for
from rl_transport._objects.weights.fill.walk import fill, may_take_a_part

__all__ = ["Misfit", "Torn", "device_for", "fill", "may_take_a_part"]
