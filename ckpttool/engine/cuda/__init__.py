"""The torch back end: the same code on `cpu` and on `cuda`. Imported only when it is asked for.

Reads, CRCs and hashes stay on the CPU. Everything that is particular to CUDA is in `streams.py`.
"""
