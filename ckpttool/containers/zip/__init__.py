"""Reads and writes zip files in the way that torch lays them out."""
