"""Column tables, whose rows are filled in by stages."""

from rl_transport._objects.table import status  # noqa: F401  (registers itself)
from rl_transport._objects.table.table import Table

__all__ = ["Table"]
