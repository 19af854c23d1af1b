"""Describes a family, which is one `model_type` of transformers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct, field

from ckpttool.mapping.architecture import Dimensions
from ckpttool.mapping.blocks import ZERO_CENTRED, blocks
from ckpttool.mapping.naming import Rule

Derived = Literal[
    "first_k_dense_replace", "mlp_only_layers", "n_shared_experts", "layer_types", "hybrid_override_pattern"
]


class Family(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    model_class: str = field(name="class")
    blocks: tuple[str, ...] = ()
    """Those that each of its models has beside a Llama's. Its namings are then made from them."""
    has: tuple[str, ...] = ()
    """The same, for a family whose namings are written out."""
    may_have: tuple[str, ...] = ()
    switches: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Config keys, and the blocks that each turns on together."""

    saved: str = "hf"
    """The naming of its files."""
    in_memory: str | None = None
    """The naming of its state dict, if that is another."""
    rules: tuple[Rule, ...] = ()
    """For the tensors of its `blocks` that it fuses or transposes."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """Its own words for parts of the neutral names."""
    saved_renames: Mapping[str, str] = field(default_factory=dict)
    """What its files change after that."""
    order: tuple[str, ...] = ()
    """The starts of neutral names that its modules list in another order than the table of blocks."""
    mtp_after_layers: bool = False

    keys: Mapping[str, str | None] = field(default_factory=dict)
    """Its own word for a config key of Llama's or of a block; None if it has no such key."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What a key that is left out means, by the usual word for it."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Config keys for which only one value can be expressed."""
    derived: tuple[Derived, ...] = ("mlp_only_layers",)
    """The keys in which its config says what the tensors of each layer show."""
    text_config: str | None = None
    """The `model_type` of its language model, whose settings then lie under this key."""

    def __post_init__(self) -> None:
        if unknown := sorted(self.features - blocks().keys()):
            raise ValueError(f"{unknown[0]} is no known block")

    @property
    def features(self) -> set[str]:
        """Returns every block that a model of the family may have."""
        return {*self.blocks, *self.has, *self.may_have, *(name for group in self.switches.values() for name in group)}

    def expresses(self, size: Dimensions) -> bool:
        """A block is not called for in a model that lacks the one that it goes with."""
        features = size.features
        needed = {name for name in (*self.blocks, *self.has) if blocks()[name].base in size.bases} - {ZERO_CENTRED}
        switched = {feature for group in self.switches.values() if set(group) <= features for feature in group}
        return needed <= features <= {*needed, *self.may_have, *switched}
