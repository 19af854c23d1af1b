"""Finds the missing parts that no comparison of layers can show: the head, and what every layer has lost."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ckpttool.checks.config.described import Described, count, of_first_expert
from ckpttool.core.findings import Finding
from ckpttool.mapping.architecture import FINAL_NORM, HEAD
from ckpttool.mapping.tables import traits, usual_names

_GENERATES = re.compile(r"(ForCausalLM|LMHeadModel|ForConditionalGeneration|ForMaskedLM)$")
_CLASSIFIES = re.compile(r"For(Sequence|Token|Image)Classification$")
_HEAD = re.compile(r"head|predictions\.decoder|^(\w+\.)*(output|output_layer|output_projection|embed_out|proj_out)\.")
_OTHER_HEAD = re.compile(r"score|classif|head|reward|logits|summary|decoder|\bfc\.")


def part_faults(model: Described) -> Iterator[Finding]:
    yield from _head_faults(model)
    if not model.text_stack:
        return
    name, stack = model.text_stack
    in_layers = {of_first_expert(rest) for tensors in stack.values() for rest in tensors}
    has_experts = any("experts." in rest for rest in in_layers)
    has_usual_names = any(map(usual_names.QKVO.search, in_layers))
    first = next((n for n in sorted(stack) if any("experts." in rest for rest in stack[n])), min(stack))
    for part in traits.PARTS:
        is_called_for = model.model_type in part.models or any(model.text.get(k) == v for k, v in part.settings)
        if (
            is_called_for
            and (has_experts if part.of_experts else has_usual_names)
            and not any(map(part.pattern.search, in_layers))
        ):
            yield model.missing(f"no layer has its {part.title}", [f"{name}.{first}.{part.usual_name}"])
    if model.model_type in traits.LLAMA_LIKE and not any("norm" in name for name in model.outside):
        yield model.missing("the norm after the last layer is not stored", [model.beside_layers(FINAL_NORM)])


def _head_faults(model: Described) -> Iterator[Finding]:
    if _CLASSIFIES.search(model.model_class) and model.is_pretrained:
        if not any(map(_OTHER_HEAD.search, model.tensors)) and not model.has_own_code:
            yield model.missing(f"{model.model_class} has a classifier, and none is stored", [], certain=False)
        return
    vocabulary = count(model.text, "vocab_size")
    if not vocabulary or not _GENERATES.search(model.model_class) or not _is_untied(model):
        return
    # A job may keep the class of its base in the config while it trains a reward or a value on top.
    heads = _HEAD if model.is_pretrained else re.compile(f"{_HEAD.pattern}|{_OTHER_HEAD.pattern}")
    named = any(map(heads.search, model.outside)) or any(name.endswith(HEAD) for name in model.tensors)
    over_vocabulary = [t for t in model.outside.values() if len(t.shape) == 2 and vocabulary in t.shape]

    if not named and (model.model_type in traits.LLAMA_LIKE or len(over_vocabulary) == 1):
        message = "the head is not stored, and the config does not tie it to the embedding, so it would be random"
        yield model.missing(message, [HEAD])


def _is_untied(model: Described) -> bool:
    """Tells whether the head is a tensor of its own. transformers 4 left the setting out where it had its default."""
    said = [
        section["tie_word_embeddings"] for section in (model.config, model.text) if "tie_word_embeddings" in section
    ]
    return not any(said) if said else model.config.get("model_type") in traits.UNTIED_UNLESS_SAID
