"""Describes a checkpoint without judging it."""
