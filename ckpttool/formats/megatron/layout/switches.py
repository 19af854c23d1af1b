"""Finds the settings of a job that may make its model differ from every family.

Megatron has a thousand settings and gains more with each release, so a table lists what is known to be harmless. Any
other setting whose name speaks of the model, and that is switched on, stops a conversion.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ckpttool.containers.text import read_yaml
from ckpttool.mapping.blocks import blocks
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


def setting_arguments(block: str) -> dict[str, str]:
    """Returns the argument for each of a block's settings. A dotted one lies within an argument."""
    own = blocks()[block].settings if block in blocks() else ()
    names = {key: key for key in own} | ARGUMENTS["blocks"][block].get("settings", {})
    return {key: name for key, name in names.items() if name}


def arguments_of(*names: str) -> list[str]:
    """Returns all the arguments that these blocks speak of, or else that any does."""
    entries = {name: ARGUMENTS["blocks"][name] for name in names or ARGUMENTS["blocks"]}
    paths = [path for name in entries for path in setting_arguments(name).values()]
    paths += (argument for entry in entries.values() for key in _NAMING_ARGUMENTS for argument in entry.get(key, ()))
    return sorted({path.partition(".")[0] for path in paths})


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
