"""Faults of the machine, the network and the scheduler, known by their messages."""

from errdiag._classify.signature import Signature

SIGNATURES: tuple[Signature, ...] = (
    Signature(
        "device-memory",
        "out_of_memory",
        ("cuda out of memory", "resource_exhausted"),
        "Lower the batch size or the sequence length, or turn on activation checkpointing.",
    ),
    Signature(
        "device-assert",
        "compute",
        ("device-side assert",),
        "An index is usually out of range. CUDA_LAUNCH_BLOCKING=1 gives the exact line.",
    ),
)
