"""Makes the namings of a family that lists its blocks. Tensors keep their neutral names unless it says otherwise."""

from __future__ import annotations

import re
from collections.abc import Mapping

from msgspec import structs

from ckpttool.mapping.architecture import EMBEDDING, HEAD
from ckpttool.mapping.blocks import LAYER, MTP_LAYER, ZERO_CENTRED, blocks, tensors_of
from ckpttool.mapping.family import Family
from ckpttool.mapping.naming import Naming, Rule, in_layers

_ROTARY_BUFFERS = ("model.rotary_emb.inv_freq", LAYER + "self_attn.rotary_emb.inv_freq")
# DeepSeek's files repeat these two in each MTP layer.
_MTP_COPIES = {MTP_LAYER + "embed_tokens.weight": EMBEDDING, MTP_LAYER + "shared_head.head.weight": HEAD}


def family_naming(family: Family, in_memory: bool) -> Naming:
    """In memory, transformers 5 stacks the experts and has no MTP layers. Files may have the experts either way."""
    has_mtp = "mtp" in family.features and not in_memory
    templates = [t for t in _templates(family) if has_mtp or not t.startswith("mtp.")]
    own = [rule for rule in family.rules if _parts(rule)[0] in templates]
    stacked = [] if any(rule.stacks_experts for rule in own) else _stacked_experts(family)
    covering = {part: rule for rule in (*own, *(stacked if in_memory else ())) for part in _parts(rule)}
    rules = list(dict.fromkeys(covering.get(template) or Rule(template, (template,)) for template in templates))
    # A rule of the family's own may store another tensor under a neutral name.
    rules = [rule for rule in rules if rule in own or rule.stored not in {other.stored for other in own}]
    rules = _reordered(rules, family.order) + ([] if in_memory else stacked)

    rules = [structs.replace(rule, stored=_renamed(rule.stored, family.renames)) for rule in rules]
    layers, saved = _renamed(LAYER, family.renames), {} if in_memory else family.saved_renames
    rules = list(in_layers(rules, layers, MTP_LAYER if has_mtp else None))
    follow = has_mtp and family.mtp_after_layers
    return Naming(
        family.name,
        tuple(structs.replace(rule, stored=_renamed(rule.stored, saved)) for rule in rules),
        rebuilt=tuple(_renamed(name, family.renames) for name in _ROTARY_BUFFERS),
        zero_centred=ZERO_CENTRED in family.blocks,
        mtp_after_layers=follow,
        copies=_MTP_COPIES if follow else {},
    )


def _templates(family: Family) -> list[str]:
    """Lists every tensor that a model of the family may have."""
    optional = {name for name in family.features - set(family.blocks) if blocks()[name].without}
    used = (block for name, block in blocks().items() if block.usual or name in family.features)
    templates = [template for block in used for template, _ in tensors_of(block, family.features - optional)]
    # A name that a usual block has too belongs where the family's own block has it.
    return list(dict.fromkeys(reversed(templates)))[::-1]


def _parts(rule: Rule) -> list[str]:
    """Spells a rule's parts as the table of blocks does. A family may have a rule for its first MTP layer alone."""
    parts = [part.replace(MTP_LAYER.format(layer=0), MTP_LAYER) for part in rule.parts]
    return [part.replace("{p}", leaf) for leaf in ("weight", "bias") for part in parts]


def _stacked_experts(family: Family) -> list[Rule]:
    inputs = ["up"] if "ungated" in family.blocks else ["gate", "up"]
    return [
        Rule(f"~mlp.experts.{'_'.join(parts)}_proj", tuple(f"~mlp.experts.{{expert}}.{p}_proj.weight" for p in parts))
        for parts in ((inputs, ["down"]) if "experts" in family.features else ())
    ]


def _reordered(rules: list[Rule], order: tuple[str, ...]) -> list[Rule]:
    """The rules whose parts start with one of `order` change places among themselves, so as to follow it."""
    moved = [rule for start in order for rule in rules if rule.parts[0].startswith(start)]
    in_turn = iter(moved)
    return [next(in_turn) if rule in moved else rule for rule in rules]


def _renamed(template: str, renames: Mapping[str, str]) -> str:
    return re.sub("|".join(map(re.escape, renames)), lambda found: renames[found[0]], template) if renames else template
