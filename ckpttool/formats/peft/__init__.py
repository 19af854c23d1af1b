"""Reads and writes the folders of PEFT adapters."""
