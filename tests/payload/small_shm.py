"""Run as a program where shared memory is small: stores more than fits, and prints the outcome."""

import json
import sys

import rl_transport as rt
from tests.payload.tools import episode, numbers_in

if __name__ == "__main__":
    url, name, via, *sizes = sys.argv[1:]
    with rt.connect(url, name) as run:
        fetcher, publisher = rt.TrainerFetcher(run), rt.RolloutPublisher(run, 0, 1, via=via)
        stored, errors = [], []
        for size in map(int, sizes):
            try:
                stored.append(publisher.store(episode(len(stored), size)))
            except rt.Full as error:
                errors.append(str(error))
        with fetcher.fetch(stored, timeout=30) as batch:
            vias = [item.via for item in batch]
            print(json.dumps({"numbers": numbers_in(batch), "vias": vias, "errors": errors}))
