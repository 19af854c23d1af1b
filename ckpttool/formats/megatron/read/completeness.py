"""Checks that the stored weights are the model that the saved arguments describe."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping

from ckpttool.core.findings import Code, Finding, some_of
from ckpttool.core.grouping import nested
from ckpttool.core.limits import LAYERS
from ckpttool.core.tensors import Role, tensor_key
from ckpttool.formats.megatron.layout.parameters import (
    EMBEDDING,
    HEAD,
    MODULES,
    Parameter,
    Section,
    hybrid_pattern,
    split_piece,
)
from ckpttool.formats.megatron.layout.settings import Settings
from ckpttool.formats.megatron.layout.slots import has_known_place
from ckpttool.mapping.wrappers import unwrapped

_DECODER = "decoder.layers."
_ADAPTER = re.compile(r"(^|[._])(adapters?|lora)[._]")
_ROUTER, _ROUTER_BIAS = "mlp.router.weight", "mlp.router.expert_bias"
# Settings under which the layers of a model need not all have attention and an MLP.
_UNLIKE_LAYERS = ("heterogeneous_block_specs", "heterogeneous_layers_config_path", "is_hybrid_model")

_Layer = Mapping[str, Parameter]
"""By the name within the layer."""


def completeness_findings(parameters: Collection[Parameter], settings: Settings, path: str) -> Iterator[Finding]:
    """A save of adapters alone is not held against the model's arguments, which describe its base."""
    if empty := [p.name for p in parameters if 0 in p.shape and not (p.is_buffer or p.name.endswith("bias"))]:
        yield Finding(Code.LAYOUT_MISMATCH, "holds a placeholder with no elements for a weight", path, _keys(empty))
    adapters = {p.name for p in parameters if _ADAPTER.search(p.name)}
    if settings.get("peft") or (adapters and not any(p.is_linear and p.name not in adapters for p in parameters)):
        return
    layers = nested((f"{p.stack}{p.layer}.", p.leaf, p) for p in parameters if p.stack)
    # The arguments describe one decoder. Of a model with further stacks they may describe any.
    is_decoder = all(unwrapped(p.stack) in ("", _DECODER, "mtp.layers.") for p in parameters)
    described = settings if is_decoder and isinstance(settings.get("num_layers"), int) else {}

    for name, layer in layers.items():
        yield from _expert_findings(name, layer, described.get("num_experts"), path)
    if not described:
        return
    decoder = {name: layer for name, layer in layers.items() if unwrapped(name).startswith(_DECODER)}
    yield from _depth_findings(decoder, described, path)
    lacking = [name + leaf for name, layer in decoder.items() for leaf in _lacking_in(layer, described)]
    if lacking := [*lacking, *_lacking_outside(parameters, described)]:
        message = "lacks a part of the model that its arguments describe"
        yield Finding(Code.TENSOR_MISSING, message, path, _keys(lacking))
    hidden, embeddings = described.get("hidden_size"), (p for p in parameters if p.leaf == EMBEDDING and all(p.shape))
    if other := [p.name for p in embeddings if hidden and hidden not in p.shape]:
        yield Finding(Code.LAYOUT_MISMATCH, f"its arguments give a hidden_size of {hidden}", path, _keys(other))


def _keys(names: Collection[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(tensor_key(Role.MODEL, name.rstrip(".")) for name in names))


def _has(layer: _Layer, start: str) -> bool:
    return any(leaf.startswith(start) for leaf in layer)


def _depth_findings(decoder: Mapping[str, _Layer], settings: Settings, path: str) -> Iterator[Finding]:
    count = LAYERS.check(settings["num_layers"], path)
    present = {parameter.layer for layer in decoder.values() for parameter in layer.values()}
    # A heterogeneous model may have layers that do nothing.
    may_be_empty = any(map(settings.get, _UNLIKE_LAYERS[:2]))
    if (absent := [layer for layer in range(count) if layer not in present]) and not may_be_empty:
        message = f"its arguments give {count} layers, and it lacks layer{'s' * (len(absent) > 1)} {some_of(absent)}"
        yield Finding(Code.TENSOR_MISSING, message, path)
    if max(present, default=-1) >= count:
        yield Finding(Code.LAYOUT_MISMATCH, f"its arguments give {count} layers, and it has {max(present) + 1}", path)


def _expert_findings(name: str, layer: _Layer, recorded: int | None, path: str) -> Iterator[Finding]:
    """Experts, the router's rows and `num_experts` all count the same."""
    counted = (p for leaf, p in layer.items() if p.is_expert or leaf.endswith((_ROUTER, _ROUTER_BIAS)))
    counts = {p.name: p.shape[0] for p in counted if p.shape and all(p.shape)}
    expected = recorded or counts.get(name + _ROUTER) or max(counts.values(), default=0)
    for count in sorted(set(counts.values()) - {expected}):
        message = f"holds {count} experts where {'num_experts is' if recorded else 'the router has'} {expected}"
        keys = _keys([name for name in counts if counts[name] == count])
        yield Finding(Code.TENSOR_MISSING if count < expected else Code.LAYOUT_MISMATCH, message, path, keys)


def _lacking_in(layer: _Layer, settings: Settings) -> Iterator[str]:
    rules = [MODULES["companions"], *(own for name, own in MODULES["companions_if"].items() if settings.get(name))]
    pairs = [(present, wanted) for own in rules for present, others in own.items() for wanted in others]
    # A layer that routes by a table of tokens has no bias.
    if settings.get("moe_router_enable_expert_bias") and not _has(layer, "mlp.router.tid2eid"):
        pairs.append((_ROUTER, _ROUTER_BIAS))
    # A job's own layers may name these parts in any way.
    is_stock = all(has_known_place(parameter) or parameter.is_buffer for parameter in layer.values())
    if is_stock and not (hybrid_pattern(settings) or any(map(settings.get, _UNLIKE_LAYERS))):
        is_moe = _has(layer, "mlp.experts.") or _has(layer, _ROUTER)
        pairs.append(("", "mlp.router." if is_moe else "mlp.linear_fc1.weight"))
        if not (_has(layer, "self_attention.linear_kv_") or _has(layer, "self_attention.out_proj.")):
            pairs.append(("", "self_attention.linear_qkv.weight"))
    if is_stock:
        yield from (wanted for present, wanted in pairs if _has(layer, present) and not _has(layer, wanted))
        yield from _lacking_pieces(layer)
    elif (_ROUTER, _ROUTER_BIAS) in pairs and _ROUTER in layer and _ROUTER_BIAS not in layer:
        yield _ROUTER_BIAS


def _lacking_pieces(layer: _Layer) -> Iterator[str]:
    """The convolution runs over some pieces of the projection, so each of its own is one of those."""
    for whole, piece in map(split_piece, layer):
        block, is_convolution, _ = whole.partition("conv1d.")
        wanted = f"{block}in_proj.weight.{piece}"
        if piece and is_convolution and wanted not in layer:
            yield wanted


def _lacking_outside(parameters: Collection[Parameter], settings: Settings) -> Iterator[str]:
    sections, leaves = {p.section for p in parameters}, {p.leaf for p in parameters}
    if settings.get("mtp_num_layers") and Section.MTP not in sections:
        yield "mtp.layers"
    # A model with parts of its own outside the layers, such as a critic's value head, may have them for any of these.
    if Section.OTHER in sections:
        return
    if EMBEDDING not in leaves:
        yield EMBEDDING
    if Section.FINAL_NORM not in sections and any("norm" in leaf for leaf in leaves):
        yield f"decoder.{'final_norm' if hybrid_pattern(settings) else 'final_layernorm'}.weight"
    if settings.get("untie_embeddings_and_output_weights") and HEAD not in leaves:
        yield HEAD
