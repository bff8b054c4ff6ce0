"""Episodes, stored by worker index and requested by number."""

from rl_transport._objects.episodes.fetcher import TrainerFetcher
from rl_transport._objects.episodes.publisher import RolloutPublisher

__all__ = ["RolloutPublisher", "TrainerFetcher"]
