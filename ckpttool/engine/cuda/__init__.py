"""Runs the engine's arithmetic on torch, with the same code for `cpu` and `cuda`. It is imported only when asked for.

Reads, CRCs, hashes and plain copies stay on the CPU. What is particular to CUDA is in `streams.py` and `fused/`.
"""
