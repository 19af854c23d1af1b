"""Reads and writes the store of an index and `.distcp` files, on which DCP and Megatron both build."""
