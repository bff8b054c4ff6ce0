"""The other tests rely on the stand-in to notice what CUDA leaves undefined."""

from pathlib import Path

import pytest
import torch

from rl_transport._payload.cuda import driver


def call(actor, name, *arguments):
    return getattr(driver, name)(torch.device("cuda", 0), *arguments)


@pytest.mark.parametrize("misuse", ["freed while it was mapped", "after its owner had died"])
def test_the_stand_in_notices_misuse(machine, misuse):
    owner, importer = machine.start(), machine.start()
    address, handle = owner.do(call, "allocate", 4096)
    with pytest.raises(OSError, match="INVALID_CONTEXT"):
        owner.do(call, "open_handle", handle)
    mapped = importer.do(call, "open_handle", handle)
    if misuse.startswith("freed"):
        owner.do(call, "free", address)
    else:
        owner.kill()
        importer.do(read, mapped)
    faults = Path(machine.memory, "faults")
    assert misuse in faults.read_text()
    faults.unlink()


def read(actor, address):
    call(actor, "copy_out", [(address, 8)])
