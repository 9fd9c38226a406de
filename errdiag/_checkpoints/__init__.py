"""check-ckpt: validates checkpoints without importing a framework or running a pickle.

`engine` drives a check. `walk` hands each folder and file to the modules in `formats`, which read
metadata into an `Inspection` and leave it jobs for `deep`. `runs` knows which step a resume picks.
Every byte comes through `storage`.
"""
