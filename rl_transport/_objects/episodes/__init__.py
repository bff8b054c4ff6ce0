"""Episodes, stored by worker index and requested by number."""

from rl_transport._objects.episodes import status  # noqa: F401  (registers itself)
from rl_transport._objects.episodes.fetcher import TrainerFetcher
from rl_transport._objects.episodes.publisher import RolloutPublisher

__all__ = ["RolloutPublisher", "TrainerFetcher"]
