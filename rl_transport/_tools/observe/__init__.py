"""Looking at a server and its runs from outside, without joining any."""

from rl_transport._tools.observe.flat import flat_stats
from rl_transport._tools.observe.observer import Observer

__all__ = ["Observer", "flat_stats"]
