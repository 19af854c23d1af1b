"""Finds the missing parts that no comparison of layers can show: the head, and what every layer has lost."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ckpttool.checks.config.described import Described, count, of_first_expert
from ckpttool.core.findings import Finding
from ckpttool.mapping.architecture import HEAD
from ckpttool.mapping.classes.table import class_name
from ckpttool.mapping.tables import usual_names

_GENERATES = re.compile(r"(ForCausalLM|LMHeadModel|ForConditionalGeneration|ForMaskedLM)$")
_CLASSIFIES = re.compile(r"For(Sequence|Token|Image)Classification$")
_HEAD = re.compile(r"head|predictions\.decoder|^(\w+\.)*(output|output_layer|output_projection|embed_out|proj_out)\.")
_OTHER_HEAD = re.compile(r"score|classif|head|reward|logits|summary|decoder|\bfc\.")


def class_part_faults(model: Described) -> Iterator[Finding]:
    if model.kind and model.expected and (lacking := list(model.expected.lacking())):
        yield model.missing(f"a {model.kind.name} has a tensor that is not stored", lacking)


def router_bias_faults(model: Described) -> Iterator[Finding]:
    if model.text_stack and any(model.text.get(key) == on for key, on in usual_names.WITH_ROUTER_BIAS.items()):
        name, stack = model.text_stack
        routed = [number for number in sorted(stack) if any("experts." in rest for rest in stack[number])]
        in_layers = {of_first_expert(rest) for tensors in stack.values() for rest in tensors}
        if routed and not any(map(usual_names.ROUTER_BIAS.search, in_layers)):
            yield model.missing(
                "no layer has its router bias", [f"{name}.{routed[0]}.mlp.gate.e_score_correction_bias"]
            )


def head_faults(model: Described) -> Iterator[Finding]:
    model_class = class_name(model.config)
    if _CLASSIFIES.search(model_class) and model.is_pretrained:
        if not any(map(_OTHER_HEAD.search, model.tensors)) and not model.has_own_code:
            yield model.missing(f"{model_class} has a classifier, and none is stored", [], certain=False)
        return
    vocabulary = count(model.text, "vocab_size")
    if not vocabulary or not _GENERATES.search(model_class) or not _is_untied(model):
        return
    # A job may keep the class of its base in the config while it trains a reward or a value on top.
    heads = _HEAD if model.is_pretrained else re.compile(f"{_HEAD.pattern}|{_OTHER_HEAD.pattern}")
    named = any(map(heads.search, model.outside)) or any(name.endswith(HEAD) for name in model.tensors)
    over_vocabulary = [t for t in model.outside.values() if len(t.shape) == 2 and vocabulary in t.shape]

    if not named and (
        (model.kind and HEAD in model.kind.templates and not over_vocabulary) or len(over_vocabulary) == 1
    ):
        message = "the head is not stored, and the config does not tie it to the embedding, so it would be random"
        yield model.missing(message, [HEAD])


def _is_untied(model: Described) -> bool:
    """Tells whether the head is a tensor of its own. transformers 4 left the setting out where it had its default."""
    said = [
        section["tie_word_embeddings"] for section in (model.config, model.text) if "tie_word_embeddings" in section
    ]
    kind = model.kind
    if said:
        return not any(said)
    is_tied = kind and (kind.is_tied_by_default or any(map(_HEAD.search, kind.always_tied)))
    return bool(kind and kind.is_named_by(model.config) and not is_tied)
