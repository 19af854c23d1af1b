"""Finds the settings of a job that may make its model differ from every family.

Megatron has a thousand settings and gains more with each release, so a table lists what is known to be harmless. Any
other setting whose name speaks of the model, and that is switched on, stops a conversion.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ckpttool.containers.text import read_yaml
from ckpttool.mapping.tables import table

ARGUMENTS = read_yaml(table("megatron_arguments"))
_HARMLESS = {name for names in ARGUMENTS["harmless"].values() for name in names}
_HARMLESS_STARTS = ("_", *(f"{start}_" for start in ARGUMENTS["harmless_starts"]))
_WHAT, _HOW, _MATCHED = set(ARGUMENTS["what"]), set(ARGUMENTS["how"]), ARGUMENTS["matched"]
_FACTORS = ("mult", "multiplier", "scale", "scale_factor", "scaling_factor")
_NAMING_ARGUMENTS = ("switches", "shown_by", "implies", "reads")
_NEVER_ZERO = ("rotary_percent",)
_SPECS = ("spec", "transformer_layer_spec")
# The layer specs of Megatron, NeMo and Bridge themselves.
_STOCK_SPEC = re.compile(
    r"local|megatron\.core\.models\.gpt\.gpt_layer_specs\b.*|.*\bget_(gpt|deepseek)_(layer|decoder)_\w*spec"
    r"|.*\b(get_transformer_block_with_experimental_attention_variant|gemma3_layer|qwen35_\w*stack)_spec"
    r"|(.*\.)?(default|local|transformer_engine(_full)?|quantization|modelopt_transformer)_layer_spec"
)


def arguments_of(block: Mapping[str, Any]) -> set[str]:
    """Returns the names of all that an entry in the table of blocks speaks of."""
    paths = [*block.get("settings", {}).values(), *(n for key in _NAMING_ARGUMENTS for n in block.get(key, ()))]
    return {path.partition(".")[0] for path in paths}


BLOCK_ARGUMENTS = sorted({name for block in ARGUMENTS["blocks"].values() for name in arguments_of(block)})


def unmatched(settings: Mapping[str, Any]) -> list[str]:
    """Returns the names of the settings that may make the model compute something that no family does."""
    return [name for name, value in settings.items() if not _is_matched(str(name), value)]


def _is_matched(name: str, value: Any) -> bool:
    if value is None or (isinstance(value, int | float | str | list | tuple) and not value and name not in _NEVER_ZERO):
        return True
    values = value if isinstance(value, list | tuple) else [value]
    if name in _MATCHED:
        return all(isinstance(one, int | float | str) and one in _MATCHED[name] for one in values)
    if name in _SPECS:
        return bool(_STOCK_SPEC.fullmatch(".".join(map(str, values))))
    words = set(name.lower().split("_"))
    if name in _HARMLESS or name.startswith(_HARMLESS_STARTS) or words & _HOW or not words & _WHAT:
        return True
    return name.endswith(_FACTORS) and type(value) in (int, float) and value == 1
