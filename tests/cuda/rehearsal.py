"""Runs the GPU benchmark's logic on the stand-in. The figures that it prints mean nothing."""

import os

from scripts.benchmarks import gpu
from tests.cuda import standin

standin.install(os.environ["STAND_IN_MEMORY"], ["first"])  # its children import this module too

if __name__ == "__main__":
    gpu.GOALS = {1: gpu.GOALS[64], 2: gpu.GOALS[1000]}
    gpu.main()
