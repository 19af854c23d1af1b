"""Runs the engine on torch, with the same code for `cpu` and `cuda`. It is imported only when it is asked for.

Reads, CRCs and hashes stay on the CPU. Everything that is particular to CUDA is in `streams.py`.
"""
