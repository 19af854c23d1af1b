"""Fills a training job's tensors over its own process group. Only torch is used, so gloo and NCCL run the same code."""
