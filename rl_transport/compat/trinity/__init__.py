"""Trinity-RFT's buffers, of versions 0.2 and 0.6. docs/migration/trinity.md has the differences."""

from rl_transport.compat.trinity._database import DBWrapper
from rl_transport.compat.trinity._file import FileWrapper
from rl_transport.compat.trinity._install import install
from rl_transport.compat.trinity._queue import QueueStorage, QueueWrapper

__all__ = ["DBWrapper", "FileWrapper", "QueueStorage", "QueueWrapper", "install"]
