"""How often the server has lost this process's confirmed writes, and what callers are told."""

from rl_transport._base.errors import Unavailable
from rl_transport._base.text import shown


class Rollbacks:
    """One membership's count of them."""

    def __init__(self, run_name: str) -> None:
        self._run = shown(run_name)
        self.count = 0
        self.reported = 0
        """What the count was when any caller was last told."""
        self.is_superseded = False
        self.server_id: str | None = None
        """Of the Redis process that was last known to have the run."""

    def note_run_gone(self, server_id: str | None) -> None:
        """If the same Redis process no longer has the run, then somebody meant to delete it."""
        self.count += server_id != self.server_id

    def run_gone(self) -> Unavailable:
        if self.is_superseded:
            return Unavailable(
                f"run {self._run} has been launched again, so this trainer of the earlier launch "
                "can no longer use it"
            )
        return Unavailable(
            f"run {self._run} is no longer on the server: it was deleted, or the server came back "
            "empty. What it held is gone; connect again to start afresh"
        )

    def report(self, is_run_gone: bool) -> Unavailable:
        self.reported = self.count
        if is_run_gone:
            return self.run_gone()
        return Unavailable(
            f"the server has lost writes to run {self._run} that it had confirmed: it came back "
            "from an older snapshot, or a replica that was behind took over. This call stored "
            "nothing, and later ones will work"
        )
