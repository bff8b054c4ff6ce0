from tests.commands import launch

__all__ = ["launch"]
