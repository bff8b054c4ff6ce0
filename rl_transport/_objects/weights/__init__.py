"""Weights, published by a trainer and read whole by any number of workers."""

from rl_transport._objects.weights import status  # noqa: F401  (registers itself)
from rl_transport._objects.weights.weights import Weights

__all__ = ["Weights"]
