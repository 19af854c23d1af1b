"""Computes checksums and digests from the reads and writes that happen anyway."""
