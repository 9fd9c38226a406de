"""The errors of a device that no process outlives."""

from __future__ import annotations

import re

from errdiag._core.failure import Failure

# After one of these, every later call of the device fails in the same way.
_STICKY = re.compile(
    r"device-side assert|illegal (?:memory access|instruction)|misaligned address"
    r"|unspecified launch failure|uncorrectable (?:ECC|NVLink)|launch timed out"
    r"|CUDA_ERROR_(?:ASSERT|ILLEGAL_\w+|LAUNCH_\w+|MISALIGNED_ADDRESS|ECC_UNCORRECTABLE)"
    r"|CUBLAS_STATUS_EXECUTION_FAILED|CUDNN_STATUS_EXECUTION_FAILED",
    re.I,
)


def poisons_the_process(failure: Failure) -> bool:
    return _STICKY.search(failure.messages) is not None
