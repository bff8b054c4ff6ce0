"""Which items an archive of files already has."""

import sqlite3


class WrittenIds:
    """The ids that an archive has already, so that an item which comes again is saved once."""

    def __init__(self) -> None:
        # A nameless database spills to disk, so memory stays level in an endless run.
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE ids (id TEXT PRIMARY KEY) WITHOUT ROWID")

    def add(self, identifier: str) -> bool:
        """Returns whether it is new."""
        cursor = self._database.execute("INSERT OR IGNORE INTO ids VALUES (?)", [identifier])
        return cursor.rowcount > 0

    def close(self) -> None:
        self._database.close()
