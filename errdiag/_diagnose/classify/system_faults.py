"""Faults of the machine, the network and the scheduler, known by their messages.

The first row that matches wins, so a cause stands above the vaguer messages that quote it. The
comments name the sources that print the text.
"""

from errdiag._core.hint import Hint
from errdiag._diagnose.classify.signals import RESUME
from errdiag._diagnose.classify.signature import Signature

_BAD_GPU = Hint(
    "The GPU is at fault, not the code.",
    "Exclude this node, tell whoever runs the cluster, and resume from the last checkpoint.",
)
_DEVICE_MEMORY = "Lower the batch size or the sequence length, or turn on activation checkpointing."
_HOST_MEMORY = "Hold less in memory, use fewer loader workers, or give the job more memory."
_PEER = Hint("This rank only saw another one vanish.", "The cause is in that rank's output.")
_WAITED = Hint(
    "This rank waited for another.", "Look for the rank that never reached the collective."
)
_WORKER = Hint(
    "Run errdiag scan on the dataset: it names the sample that kills the worker.", runs_errdiag=True
)

_HARDWARE = (
    # cudaGetErrorString, nvidia-smi, and NVIDIA's Xid table for the kernel log
    Signature(
        "ecc",
        "hardware",
        ("uncorrectable ecc error", "cuda_error_ecc_uncorrectable"),
        _BAD_GPU,
        pattern=r"ecc error (?:encountered|detected)|cuda",
        standalone=True,
    ),
    Signature(
        "xid",
        "hardware",
        ("nvrm: xid (pci:",),
        _BAD_GPU,
        pattern=r"xid \(\S+\): (?:48|6[24]|7[49]|9[45]|119|120|140)\b",
        standalone=True,
    ),
    Signature(
        "gpu-lost",
        "hardware",
        ("fallen off the bus", "gpu is lost.  reboot"),
        _BAD_GPU,
        pattern=r"\bgpu",
        standalone=True,
    ),
    Signature("nvlink", "hardware", ("uncorrectable nvlink error",), _BAD_GPU, standalone=True),
)

_MEMORY = (
    # torch's CUDA allocator, cuBLAS, NCCL's CUDACHECK, and XLA's status codes
    Signature(
        "device-memory",
        "out_of_memory",
        (
            "cuda out of memory",
            "hip out of memory",
            "error: out of memory",
            "cuda_error_out_of_memory",
            "cublas_status_alloc_failed",
            "'out of memory'",
            "resource_exhausted",
            "_bfc) ran out of memory",
            "computation: out of memory",
        ),
        _DEVICE_MEMORY,
        pattern=r"(?:cuda|hip|cublas|_bfc|computation:).{0,40}(?:memory|alloc)"
        r"|resource_exhausted.{0,200}(?:memory|alloc|\boom\b|reserve)",
        standalone=True,
    ),
    # Slurm's cgroup plugins, Linux's oom_kill.c, Kubernetes' container status, Ray's monitor,
    # LSF's termination reasons
    Signature(
        "memory-kill",
        "out_of_memory",
        (
            " oom_kill event",
            " oom-kill event",
            "exceeded job memory limit",
            "out of memory: killed process",
            "oomkilled",
            "node running low on memory",
            "low on resource: memory",
            "term_memlimit: job killed",
        ),
        "The job went past the host's memory limit and was killed.",
        _HOST_MEMORY,
        pattern=r"^(?!.*(?:oomkilled\W+false|\b(?:0|no) oom))",
        standalone=True,
    ),
    # c10/core/impl/alloc_cpu.cpp, NumPy, and the C++ runtime
    Signature(
        "host-memory",
        "out_of_memory",
        ("defaultcpuallocator: ", "std::bad_alloc", "memoryerror: unable to allocate"),
        _HOST_MEMORY,
        standalone=True,
    ),
    # torch/csrc/DataLoader.cpp and torch/utils/data/dataloader.py
    Signature(
        "shared-memory",
        "out_of_memory",
        ("bus error encountered in worker", "killed by signal: bus error", "shared memory(shm)"),
        "Loader workers ran out of shared memory.",
        "Enlarge /dev/shm (docker run --shm-size), or use fewer workers.",
        standalone=True,
    ),
    # NCCL's shmutils.cc
    Signature(
        "nccl-shared-memory",
        "out_of_memory",
        ("error while creating shared memory segment",),
        "NCCL ran out of shared memory.",
        "Enlarge /dev/shm (docker run --shm-size).",
    ),
)

_DEVICE = (
    # DeepSpeed's loss_scaler.py
    Signature(
        "loss-scale",
        "compute",
        ("loss scale already at minimum",),
        "The gradients overflow at every scale.",
        "Train in bfloat16, or lower the learning rate.",
    ),
    # cudaGetErrorString, and the text of an assert() in a kernel
    Signature(
        "device-assert",
        "compute",
        ("device-side assert triggered", ",0,0], thread: [", ",0], thread: [0,"),
        "An index is usually out of range: a token id or a label.",
        "CUDA_LAUNCH_BLOCKING=1 gives the exact line.",
        standalone=True,
    ),
    Signature(
        "device-fault",
        "compute",
        (
            "an illegal memory access was",
            "an illegal instruction was",
            "unspecified launch failure",
            "error: misaligned address",
        ),
        "A kernel failed. If it is always on the same GPU, look for an Xid in that node's dmesg.",
        "Run with CUDA_LAUNCH_BLOCKING=1 to get the exact line.",
        standalone=True,
    ),
    Signature(
        "xid-application",
        "compute",
        ("nvrm: xid (pci:",),
        "The driver stopped a kernel, most often for a bad address.",
        "Run with CUDA_LAUNCH_BLOCKING=1 or under compute-sanitizer.",
        pattern=r"xid \(\S+\): (?:13|31|43)\b",
        role="symptom",
        standalone=True,
    ),
    Signature(
        "peer-gpu",
        "hardware",
        ("invalid access of peer gpu memory",),
        "Either another rank died first or an NVLink failed.",
        "Look for an Xid in the node's dmesg.",
        role="suspect",
        standalone=True,
    ),
)

_HELPERS = (
    # torch/csrc/DataLoader.cpp and torch/utils/data/dataloader.py
    Signature(
        "worker-killed",
        "process",
        ("killed by signal: killed",),
        "A loader worker was killed, most often for using too much memory.",
        _HOST_MEMORY,
    ),
    Signature(
        "worker-terminated",
        "process",
        ("killed by signal: terminated",),
        "A loader worker got SIGTERM.",
        "Find what stopped the job.",
        role="symptom",
    ),
    Signature(
        "worker-crash",
        "process",
        ("segmentation fault encountered in worker", "exception encountered in worker"),
        _WORKER,
        pattern="unexpected",
        standalone=True,
    ),
    Signature("worker-crash", "process", ("dataloader worker (pid",), _WORKER),
    Signature(
        "helper-died",
        "process",
        ("pin memory thread exited", "brokenprocesspool", "died unexpectedly"),
        "A helper thread or process died.",
        "Read its own output, or, if it left none, look for an oom-kill in its node's dmesg.",
        pattern=r"pin memory|brokenprocesspool|the (?:actor|worker) died",
        role="symptom",
    ),
)

_COLLECTIVES = (
    # NCCL's net_ib transport
    Signature(
        "infiniband",
        "network",
        ("got completion from peer", "got completion with error", "async fatal event"),
        "The InfiniBand link failed, unless the peer named died first.",
        "Check both ends with ibstat, and exclude the node if it recurs.",
        role="suspect",
        standalone=True,
    ),
    # aws-ofi-nccl
    Signature(
        "fabric",
        "network",
        ("net/ofi request ",),
        "The EFA link failed, unless the peer died first.",
        "Exclude the node if it recurs.",
        pattern="completed with error",
        role="suspect",
        standalone=True,
    ),
    # c10d's ProcessGroupWrapper and reducer, and gloo's check of a message's size
    Signature(
        "collective-mismatch",
        "runtime",
        ("mismatch between collectives", "op.preamble.length <= op.nbytes"),
        "The ranks called different collectives, or with different shapes.",
        "Look for a branch that only some ranks take.",
        standalone=True,
    ),
    Signature(
        "unused-parameters",
        "runtime",
        ("expected to have finished reduction",),
        "Some parameters got no gradient.",
        "Use them in the loss, freeze them, or pass find_unused_parameters=True to "
        "DistributedDataParallel.",
        refers_back=True,
    ),
    Signature(
        "port-in-use",
        "network",
        ("the server socket has failed to listen",),
        "Another process holds the port.",
        "End that process, or choose another --master-port.",
    ),
    # c10d's ProcessGroupNCCL.cpp, ProcessGroupGloo.cpp and stores; gloo; XLA's coordination service
    Signature(
        "collective-timeout",
        "timer",
        (
            "watchdog caught collective operation timeout",
            "operation to complete",
            "timeout caused pair closure",
            "monitoredbarrier",
            "barrier timed out",
            "termination timeout for `",
        ),
        _WAITED,
        pattern=r"watchdog|waiting \d+ms for|pair closure|deadline_exceeded|timed out\. id|for `"
        r"|(?:failed to pass|timed out in|reached) monitoredbarrier",
        role="timeout",
        standalone=True,
    ),
    Signature(
        "store-timeout",
        "timer",
        (
            "diststoreerror",
            "socket timeout",
            "client socket has timed out",
            "rendezvoustimeout",
            "getkeyvalue() timed out",
            "got error: wait timeout",
        ),
        "Not every rank joined in time.",
        "Check that all were started, and that they can reach MASTER_ADDR.",
        pattern=r"diststoreerror|runtimeerror: socket timeout|c10d|client socket|rendezvous|getkey",
        role="timeout",
    ),
    Signature(
        "watchdog-stuck",
        "timer",
        ("watchdog got stuck for",),
        "A CUDA or NCCL call never returned, or a thread held the GIL.",
        "Take a stack of this rank with py-spy dump when it recurs.",
        role="timeout",
        standalone=True,
    ),
    # gloo's pair.cc, NCCL's socket.cc and error strings, XLA's coordination service
    Signature(
        "peer-lost",
        "network",
        (
            "gloo/transport/",
            "connection closed by peer [",
            "closed by remote peer",
            "remote process exited or",
            "ncclremoteerror",
            "communicator was aborted",
            "jax distributed service detected fatal",
            "stopped sending heartbeats",
            "the leader task was preempted",
        ),
        _PEER,
        pattern=r"nccl|jax dist|heartbeats|leader|peer (?:\[|\S+<\d)|socketprogress"
        r"|gloo.{0,200}(?:peer|(?:read|writev?) error|closed|broken pipe|refused)",
        role="lost-peer",
        standalone=True,
    ),
    Signature(
        "peer-lost",
        "network",
        (
            "distnetworkerror",
            "rendezvousconnection",
            "rendezvousclosed",
            "coordinationservice",
            "ncclsystemerror",
            "via c10d key-value store",
        ),
        _PEER,
        pattern=r"(?s)^(?!.*ncclsystem)|connection (?:reset|refused|closed)|broken pipe",
        role="lost-peer",
    ),
    Signature(
        "nccl",
        "network",
        ("ncclsystemerror", "ncclinternalerror", "ncclunhandledcudaerror"),
        "Run again with NCCL_DEBUG=WARN: the first NCCL WARN line names the call that failed.",
        role="suspect",
        standalone=True,
    ),
)

_SCHEDULERS = (
    # Slurm's slurmstepd/req.c, the kubelet's eviction manager, XLA's preemption notifier; PBS; LSF
    Signature(
        "node-failure",
        "hardware",
        ("due to node failure", "uncorrectable memory error at", "srun: error: node failure"),
        "A node of the job went down.",
        "Exclude that node, and resume from the last checkpoint.",
        role="stop",
        standalone=True,
    ),
    Signature(
        "time-limit",
        "timer",
        ("due to time limit", "pbs: job killed: walltime", "term_runlimit: job killed"),
        Hint(
            "Ask for more time, and resume from the newest good checkpoint.",
            aside="errdiag check-ckpt on the run folder names it.",
            runs_errdiag=True,
        ),
        pattern=r"(?:job|step) \d.{0,100} cancelled|\*\*\*|: job killed",
        role="stop",
        standalone=True,
    ),
    Signature(
        "preempted",
        "preempted",
        (
            "due to preemption",
            "due to job requeue",
            "the node was low on resource",
            "received preemption notice",
        ),
        RESUME,
        pattern=r"(?:job|step) \d.{0,100} cancelled|\*\*\*|low on resource|preemption notice",
        role="stop",
        standalone=True,
    ),
    Signature(
        "cancelled",
        "process",
        (" cancelled at 20",),
        "Someone or something ran scancel.",
        "Run sacct -j to see who.",
        pattern=r"\*\*\* (?:job|step) ",
        role="stop",
        standalone=True,
    ),
)

_CHECKPOINTS = (
    # torch's inline_container.cc, and safetensors
    Signature(
        "checkpoint-damaged",
        "io",
        ("pytorchstreamreader failed", "error while deserializing header"),
        "The file is damaged or cut short.",
        "Use an older copy.",
    ),
    Signature(
        "checkpoint-write",
        "io",
        ("pytorchstreamwriter failed", "] . unexpected pos "),
        "The write failed, most often as the disk or the quota is full.",
        "Free some space.",
    ),
)

SIGNATURES = (*_HARDWARE, *_MEMORY, *_DEVICE, *_HELPERS, *_COLLECTIVES, *_SCHEDULERS, *_CHECKPOINTS)
