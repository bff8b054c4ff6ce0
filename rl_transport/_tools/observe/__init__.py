"""Looking at a server and its runs from outside, without joining any."""

from rl_transport._tools.observe.observer import Observer, flat_stats

__all__ = ["Observer", "flat_stats"]
