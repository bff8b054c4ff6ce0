"""Looking into archives as a user would."""

import json
from pathlib import Path

import sqlalchemy as sa


def query(target, statement):
    engine = sa.create_engine(target if "://" in target else f"sqlite:///{target}")
    try:
        with engine.begin() as connection:
            result = connection.execute(sa.text(statement).columns(value=sa.JSON))
            return [dict(row) for row in result.mappings()] if result.returns_rows else None
    finally:
        engine.dispose()


def records(target):
    if str(target).endswith(".jsonl"):
        return [json.loads(line) for line in Path(target).read_text().splitlines()]
    return query(target, "SELECT * FROM rl_transport_archive ORDER BY position")


def values(target):
    return [record["value"] for record in records(target)]


def take_all(queue):
    with queue.get(100_000, at_least=0) as batch:
        return batch


def settings_of(run, name):
    return next(entry["settings"] for entry in run.status()["objects"] if entry["name"] == name)
