"""`errdiag check-ckpt`: validates checkpoints, with no framework, and runs no pickle."""
