"""Checks that there are as many layers as the config says, and that none lacks what similar ones have."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from ckpttool.checks.config.described import (
    TEXT,
    Config,
    Described,
    Stack,
    absent_numbers,
    count,
    of_first_expert,
    sense_of,
)
from ckpttool.core.findings import Code, Finding, some_of
from ckpttool.mapping.tables import usual_names

_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_PREDICTION_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_layers", "mtp_num_hidden_layers")
_OF_QUANTISED = re.compile(r"\.(?:qweight|weight_packed)$")
_NESTED = re.compile(r"\.\d+\.((blocks?|layers)\.)?\d+\.")
_MOST_KINDS = 64


def layer_count_faults(model: Described) -> Iterator[Finding]:
    for layers, section, stacks in _counts(model):
        model.checked.add("layer count")
        yield from _against_count(model, layers, section, stacks)
    for stack, stored, _ in model.expected.layer_counts() if model.expected and not model.stacks else ():
        yield from [] if stored else [model.missing("no layer is stored", [f"{stack}.0"])]


def unlike_layers(model: Described) -> Iterator[Finding]:
    for name, stack in model.stacks.items():
        # The stages of a vision model, and the blocks within them, differ in many ways.
        if not any(_NESTED.search(f"{name}.0.{rest}") for rest in stack[min(stack)]):
            yield from _against_each_other(model, name, stack)


def _counts(model: Described) -> Iterator[tuple[int, Config, dict[str, Stack]]]:
    """Returns each layer count, with its part of the config and the stacks that it may be about."""

    def stacks(sense: str, word: str = "") -> dict[str, Stack]:
        return {name: s for name, s in model.stacks.items() if sense_of(name) == sense and word in name.split(".")}

    text = model.text
    if decoder := count(text, "decoder_layers", "num_decoder_layers"):
        encoder = count(text, "encoder_layers", "num_encoder_layers", *_LAYERS)
        wanted = [(encoder, text, stacks(TEXT, "encoder")), (decoder, text, stacks(TEXT, "decoder"))]
    else:
        is_whole = text is model.config and not any(key.endswith(("vision_config", "audio_config")) for key in text)
        own = {name: stack for name, stack in model.stacks.items() if is_whole or sense_of(name) == TEXT}
        kinds = text.get("layers_block_type")
        wanted = [(count(text, *_LAYERS) or (len(kinds) if isinstance(kinds, list) else None), text, own)]
    for sense in ("vision", "audio"):
        if isinstance(section := model.config.get(f"{sense}_config"), Mapping):
            own = {name: stack for name, stack in model.stacks.items() if sense_of(name) == sense}
            wanted.append((count(section, *_LAYERS, "depth", "encoder_layers"), section, own))
    return ((layers, section, found) for layers, section, found in wanted if layers and found)


def _against_count(model: Described, layers: int, section: Config, stacks: Mapping[str, Stack]) -> Iterator[Finding]:
    """Reports missing and surplus layers. Those of multi-token prediction come last, and may be left out."""
    most = layers + (count(section, *_PREDICTION_LAYERS) or 0)
    whole = [stack for stack in stacks.values() if not any(True for _ in absent_numbers(stack, layers))]
    if any(max(stack) < most for stack in whole):
        return
    name, stack = max(stacks.items(), key=lambda item: sum(map(len, item[1].values())))
    if absent := [f"{name}.{number}" for number in absent_numbers(stack, layers)]:
        held = sum(number < layers for number in stack)
        message = f"the config has {layers} layers, and {held} are stored; a pipeline stage may not have saved its own"
        # Code of its own may count its towers' layers in any way.
        yield model.missing(message, absent, certain=section is model.text or not model.has_own_code)
    elif len(stacks) == 1:
        surplus = some_of(f"{name}.{number}" for number in sorted(stack) if number >= most)
        yield Finding(Code.CONFIG_REMARK, f"the config has {layers} layers, so {surplus} would not be loaded")


def _against_each_other(model: Described, name: str, stack: Stack) -> Iterator[Finding]:
    """Reports a layer whose tensors are a subset of another's. Different kinds of layer each have some of their own."""
    kinds: dict[frozenset[str], list[int]] = {}
    layers = count(model.text, *_LAYERS) if count(model.text, *_PREDICTION_LAYERS) else None
    for number, tensors in stack.items():
        if layers is None or number < layers:
            kinds.setdefault(frozenset(_compared(model, tensors)), []).append(number)
    for own, numbers in kinds.items() if len(kinds) <= _MOST_KINDS else ():
        if fuller := [kind for kind in kinds if own < kind]:
            like = min(fuller, key=len)
            lacking = sorted(like - own)
            # In a first or last layer, or a whole block of one, an unknown architecture may do without.
            is_lone_inner = len(numbers) == 1 and min(stack) < numbers[0] < max(stack) and len(lacking) == 1
            is_usual = len(lacking) <= 2 and all(map(usual_names.IN_EVERY_LAYER.search, lacking))
            certain = is_lone_inner or is_usual
            if certain or len(numbers) == 1 < len(kinds[like]):
                names = (f"{name}.{number}.{rest}" for number in numbers for rest in lacking)
                yield model.missing(f"a layer lacks what layer {kinds[like][0]} has", names, certain)


def _compared(model: Described, tensors: Mapping[str, object]) -> Iterator[str]:
    """Yields a layer's names without any trace of quantisation, since only some layers may be quantised."""
    shares_kv = count(model.text, "num_kv_shared_layers")
    for rest in {of_first_expert(rest) for rest in tensors}:
        if not usual_names.IN_SOME_LAYERS.search(rest) and not (shares_kv and usual_names.KEYS_AND_VALUES.search(rest)):
            yield _OF_QUANTISED.sub(".weight", rest)
