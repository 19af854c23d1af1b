"""Moves bytes in fixed memory: gathers boxes of arrays, keeps the CRC ledger, scans and writes files."""
