"""Describes each optimizer as a table of its slots and its hyperparameters. Another package needs only these names."""

from ckpttool.training.optimizers.registry import register_optimizer
from ckpttool.training.optimizers.table import Geometry, Optimizer, Slot, Words

__all__ = ["Geometry", "Optimizer", "Slot", "Words", "register_optimizer"]
