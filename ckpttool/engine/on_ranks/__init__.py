"""Sharing a command among the ranks of torchrun or srun. Only `launch` may be imported without torch."""
