"""The processor time that a member uses while it has nothing to do."""

import argparse
import contextlib
import time

import rl_transport as rt
from scripts.benchmarks.harness import clean_slate, redis_server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10.0)
    seconds = parser.parse_args().seconds
    with redis_server() as url, clean_slate(url), rt.connect(url) as run:
        publisher, fetcher = rt.RolloutPublisher(run, 0, 1), rt.TrainerFetcher(run)
        waits = {
            "connected": lambda: time.sleep(seconds),
            "waiting for a request": lambda: next(publisher.requests(timeout=seconds)),
            "waiting for 20 episodes": lambda: fetcher.fetch(range(20), timeout=seconds),
        }
        for name, wait in waits.items():
            started = time.process_time()
            with contextlib.suppress(rt.Timeout):
                wait()
            print(f"{name:<24} {(time.process_time() - started) / seconds:.3%} of a core")


if __name__ == "__main__":
    main()
