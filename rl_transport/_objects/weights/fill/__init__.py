"""Copying weights into existing memory: all of them or, if any does not fit, none."""

from rl_transport._objects.weights.fill.misfits import Torn
from rl_transport._objects.weights.fill.placing import device_for
from rl_transport._objects.weights.fill.walk import fill

__all__ = ["Torn", "device_for", "fill"]
