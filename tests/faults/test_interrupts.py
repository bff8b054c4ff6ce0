"""Real signals interrupt the library at random moments, and the same handles are used afterwards.

The workloads, and what each of them checks, are in the package `interrupts`.
"""

import signal
from collections import Counter
from functools import partial

import pytest

import rl_transport as rt
from tests.faults.interrupts import (
    envs,
    episodes,
    opening,
    queues,
    replay,
    services,
    tables,
    trajectories,
    weights,
)
from tests.faults.interrupts.harness import interrupt

WORKLOADS = (
    episodes.EpisodesNumbered,
    episodes.EpisodesUnnumbered,
    episodes.EpisodesUnconfirmed,
    episodes.EpisodesRequested,
    episodes.EpisodesBatches,
    episodes.EpisodesRanks,
    episodes.EpisodesLarge,
    weights.WeightsLatest,
    weights.WeightsInto,
    weights.WeightsInPieces,
    queues.QueuePut,
    queues.QueuePutMany,
    queues.QueueUnconfirmed,
    queues.QueueBatches,
    queues.QueueNamedReader,
    queues.QueueRanks,
    queues.QueueReserve,
    queues.QueueProducer,
    queues.QueueLarge,
    tables.TableTake,
    tables.TableCompletes,
    tables.TableClaim,
    tables.TableWatch,
    tables.TableRanks,
    tables.TableLarge,
    replay.ReplayAdd,
    replay.ReplayBatches,
    replay.ReplayPriorities,
    replay.ReplayLarge,
    trajectories.Trajectories,
    services.Calls,
    envs.Pool,
    envs.VectorEnv,
    opening.OpenHandles,
    opening.OpenRuns,
)
ONE_OF_EACH_OBJECT = (
    episodes.EpisodesBatches,
    weights.WeightsInto,
    weights.WeightsInPieces,
    queues.QueueUnconfirmed,
    tables.TableCompletes,
    replay.ReplayAdd,
    envs.Pool,
    opening.OpenHandles,
    opening.OpenRuns,
)
CTRL_C = (signal.SIGINT, [KeyboardInterrupt])
# The library catches errors of these types for reasons of its own, as a TimeoutError is an OSError.
ALARM = (signal.SIGALRM, [TimeoutError, ValueError, IndexError, TypeError, RuntimeError])


@pytest.fixture
def strike(spawn, server, shm, run_name):
    return partial(interrupt, spawn, server, shm, run_name)


@pytest.mark.parametrize("workload", WORKLOADS)
def test_handles_carry_on_after_ctrl_c(strike, workload):
    strike(workload, 60, *CTRL_C)


def test_an_interrupt_at_the_end_of_connect_leaves_no_member(server, run_name, join, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    watcher = join()
    monkeypatch.setattr(rt.Run, "__init__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        rt.connect(server.url, run_name)
    assert [member["state"] for member in watcher.status()["members"]].count("alive") == 1


@pytest.mark.parametrize("workload", ONE_OF_EACH_OBJECT)
@pytest.mark.slow
def test_an_alarms_error_reaches_the_caller_as_itself(strike, workload):
    strike(workload, 50, *ALARM)


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_an_interrupt_may_fall_on_any_point(strike, workload):
    strike(workload, 600, None, [KeyboardInterrupt])


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_twelve_thousand_interrupts(spawn, server, shm, run_name, capsys):
    total, failures = Counter(), []
    for number, workload in enumerate(WORKLOADS):
        (directory := shm / str(number)).mkdir()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RL_TRANSPORT_SHM_DIR", str(directory))
            start = partial(spawn, RL_TRANSPORT_SHM_DIR=str(directory))
            name = f"{run_name}-{number}"
            try:
                total += interrupt(start, server, directory, name, workload, 470, *CTRL_C)
            except AssertionError as error:
                failures.append(f"{workload.__name__}: {error}")
    with capsys.disabled():
        print(
            f"\nThe {len(WORKLOADS) - len(failures)} workloads that passed got {total['signals']:,}"
            f" SIGINTs. {total['raised']:,} raised KeyboardInterrupt: {total['in_library']:,} "
            f"inside the library, and {total['in_finalizers']:,} in finalizers."
        )
    assert not failures, "\n\n".join(failures)
    assert total["raised"] >= 12_000 and total["in_library"] >= 10_000
