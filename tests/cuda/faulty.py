"""The `samebit` command, with a GPU that fails for good on one token and cannot capture graphs."""

import sys
from unittest import mock

import torch

from samebit.backends.cuda import selection
from samebit.backends.cuda.backend import CudaForward
from samebit.backends.cuda.kernels import rowwise
from samebit.cli.main import main
from tests.cuda.test_lifetime import FATAL, HARMLESS

real_run, real_add = CudaForward.run, rowwise.add


def run(self, chunks, *others):
    ids, device = chunks[0].input.token_ids, self._batch.non_finite.device
    if HARMLESS in ids:
        torch.empty(2**50, device=device)
    if FATAL in ids:
        if device.type == "cpu":
            torch.cpu.synchronize = mock.Mock(side_effect=RuntimeError("CUDA error: simulated"))
        torch.ones(1, device=device)[torch.tensor([9], device=device)].item()  # a device assert
    return real_run(self, chunks, *others)


def add(a, b):
    a.sum().item()  # which is forbidden during a capture
    return real_add(a, b)


CudaForward.run, rowwise.add, selection.faults = run, add, lambda *_: []
sys.exit(main())
