"""The table of system faults, which scan shares."""

import pytest

from errdiag._diagnose.classify import diagnose


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "device-memory"),
        ("RuntimeError: CUDA error: out of memory", "device-memory"),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling x", "device-memory"),
        ("XlaRuntimeError: RESOURCE_EXHAUSTED: Ran out of memory in space hbm", "device-memory"),
        (
            "DistBackendError: ncclUnhandledCudaError\nCuda failure 2 'out of memory'",
            "device-memory",
        ),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried", "host-memory"),
        ("RuntimeError: CUDA error: device-side assert triggered", "device-assert"),
        ("RuntimeError: CUDA error: an illegal memory access was encountered", "device-fault"),
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", "ecc"),
        (
            "RuntimeError: DataLoader worker (pid 9) is killed by signal: Bus error.",
            "shared-memory",
        ),
        ("RuntimeError: DataLoader worker (pid 9) is killed by signal: Killed.", "worker-killed"),
        ("DistBackendError: ncclRemoteError\nNET/IB: Got completion from peer a", "infiniband"),
        ("DistBackendError: ncclSystemError: x\nrecv: Connection reset by peer", "peer-lost"),
        ("DistBackendError: ncclSystemError: x\nCall to ibv_reg_mr failed", "nccl"),
        ("DistNetworkError: Failed to recv, got 0 bytes.", "peer-lost"),
        ("DistNetworkError: The server socket has failed to listen on any", "port-in-use"),
        ("DistStoreError: Timed out after 901 seconds waiting for clients.", "store-timeout"),
        ("DistBackendError: via c10d key-value store, got error: wait timeout", "store-timeout"),
        ("DistBackendError: via c10d key-value store, got error: Connection reset", "peer-lost"),
        ("DistBackendError: ncclRemoteError\nNET/OFI Request 0x1 completed with error", "fabric"),
        ("DistBackendError: Error while creating shared memory segment a", "nccl-shared-memory"),
        ("Exception: Current loss scale already at minimum - cannot decrease", "loss-scale"),
        ("XlaRuntimeError: DEADLINE_EXCEEDED: Barrier timed out. Id: a", "collective-timeout"),
        ("RuntimeError: PytorchStreamReader failed reading zip archive", "checkpoint-damaged"),
    ],
)
def test_a_known_message(text, kind):
    assert diagnose(*text.split(": ", 1)).kind == kind


@pytest.mark.parametrize(
    "text",
    [
        "ConnectionResetError: Connection reset by peer",
        "ConnectionError: Connection closed by peer",
        "OSError: connection closed by remote peer",
        "TimeoutError: socket timeout",
        "TimeoutError: gave up waiting for the operation to complete",
        "ClientError: 429 RESOURCE_EXHAUSTED: quota exceeded for reads",
        "KeyError: 'killed'",
        "ValueError: order 7 was cancelled at 2024-01-01 due to time limit",
        "ValueError: bad caption 'my luggage has fallen off the bus, and he died unexpectedly'",
        "OperationalError: sqlite error: out of memory",
    ],
)
def test_an_ordinary_dataset_s_message_is_no_system_fault(text):
    assert diagnose(*text.split(": ", 1)).kind is None
