"""Reads and writes one-file checkpoints: safetensors, `torch.save` and HDF5. Their keys are `<role>/<name>`."""

SAFETENSORS, TORCH, HDF5 = "safetensors", "torch", "hdf5"
NOTES = "ckpttool"
"""The name under which each of the three keeps what ckpttool knows beyond the tensors."""
