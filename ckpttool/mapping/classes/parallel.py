"""Gives a class's own plan for tensor parallelism, which torch's DTensors and DeepSpeed's AutoTP both follow."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ckpttool.core.tensors import Tensor
from ckpttool.mapping.catalog import Catalog
from ckpttool.mapping.classes.braces import expanded
from ckpttool.mapping.classes.rules import Config, template_of
from ckpttool.mapping.classes.table import ModelClass, native_class_of, one_of_each
from ckpttool.mapping.wrappers import unwrapped


def has_own_plan(config: Config, catalog: Catalog) -> bool:
    """A family whose names are written out has its plan among them."""
    family = catalog.families.get(str(config.get("model_type")))
    return family is not None and not family.blocks


def class_with_plan(names: Collection[str], config: Config) -> ModelClass | None:
    """Returns the config's class, if it has a plan and these names are its own."""
    few = [unwrapped(name) for name in one_of_each(names)]
    kind = native_class_of(config, few)
    return kind if kind and kind.tp and kind.fits(few) else None


def planned_axes(kind: ModelClass, weights: Mapping[str, Tensor]) -> dict[str, int]:
    """Returns the axis of each weight that the plan cuts."""
    axes = {template: axis for axis, names in kind.tp.items() for template in expanded(names)}
    # Any module may have a bias, which is cut if its weight's rows are.
    axes |= {f"{own.removesuffix('weight')}bias": 0 for own in axes if own.endswith(".weight") and not axes[own]}
    found = {name: axes.get(template_of(unwrapped(name))) for name in weights}
    return {name: axis for name, axis in found.items() if axis is not None and axis < len(weights[name].shape)}
