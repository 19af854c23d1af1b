"""Has one Triton kernel for each pass and each formula, which is launched once for a slab.

A kernel's arguments are only pointers to aligned memory. Types and sizes come from a table, so Triton compiles it in
one way, and that is the one that `proof.py` tries. Triton reads annotations as its own, so the kernels have none.
"""
