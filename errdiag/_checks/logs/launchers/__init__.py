"""The programs that start a job's processes. Each is one module, and one entry here."""

from errdiag._checks.logs.launchers import deepspeed, mpi, ray, shell, slurm, torch

#: The first that knows a line, or a prefix, has it.
LAUNCHERS = (
    *(torch.Torchrun, torch.Spawn, torch.Lightning, torch.Accelerate, slurm.Slurm, mpi.Mpi),
    *(ray.Ray, deepspeed.DeepSpeed, shell.Shell),
)
RESTARTS = tuple(phrase for launcher in LAUNCHERS for phrase in launcher.restarts)
TAGS = tuple(tag for launcher in LAUNCHERS for tag in launcher.tags)
