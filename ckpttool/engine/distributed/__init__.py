"""Shares a command among the ranks of torchrun or srun."""
