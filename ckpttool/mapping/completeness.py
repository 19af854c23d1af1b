"""Checks that a neutral model has every part of every layer, in the shape that its settings call for."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.limits import LAYERS
from ckpttool.mapping.architecture import EMBEDDING, Dimensions, Model, dimensions_of
from ckpttool.mapping.blocks import LAYER, MTP_LAYER, Block, blocks, in_words, measured, tensors_of


def require_complete(model: Model) -> None:
    weights, architecture = model.weights, model.architecture
    assert architecture is not None
    if EMBEDDING not in weights or len(weights[EMBEDDING].shape) != 2:
        raise UnsupportedError(f"the model lacks {EMBEDDING}, so it is no language model of a known family")
    size = dimensions_of(model)
    told = {name: blocks()[name] for name in architecture.blocks if blocks()[name].tensors and name != "mtp"}
    if absent := [name for name, block in told.items() if name not in size.features and block.base in size.bases]:
        raise UnsupportedError(f"the model's settings call for {in_words(absent)}, and it lacks their tensors")
    expected = dict(_expected(size))
    if missing := [name for name in expected if name not in weights]:
        raise UnsupportedError(f"the model lacks {some_of(missing)}")
    if surplus := sorted(weights.keys() - expected.keys()):
        raise UnsupportedError(f"no known model family has a place for {some_of(surplus)}")
    for name, shape in expected.items():
        if weights[name].array.shape != shape:
            found = list(weights[name].shape)
            raise UsageError(f"{name} has the shape {found}, and the model's settings call for {list(shape)}")
    if architecture.vocab and architecture.vocab > size.rows:
        raise UsageError(f"the vocabulary is said to be {architecture.vocab}, and the embedding has {size.rows} rows")


def _expected(size: Dimensions) -> Iterator[tuple[str, Shape]]:
    used = {name: block for name, block in blocks().items() if block.usual or name in size.features}
    shapes = {
        name: [(t, tuple(measured(n, size.sizes) or 0 for n in shape)) for t, shape in tensors_of(block, size.features)]
        for name, block in used.items()
    }
    for name, block in used.items():
        count = LAYERS.check(size.sizes.get(block.count or "", 1), "the model")
        outside = ((template, shape) for template, shape in shapes[name] if not template.startswith("~"))
        yield from ((template.format(layer=layer), shape) for template, shape in outside for layer in range(count))
    stacks = {LAYER: size.layer_blocks or [frozenset()], MTP_LAYER: size.mtp_blocks}
    for stack, layers in stacks.items():
        for layer, shown in enumerate(layers):
            prefix, placed = stack.format(layer=layer), _placed(shown, used, "single_blocks" in size.features)
            for name in (n for n, block in used.items() if (n if block.place else block.base) in (None, *placed)):
                for template, shape in (pair for pair in shapes[name] if pair[0].startswith("~")):
                    before, is_expert, after = template[1:].partition("{expert}")
                    experts = range(size.experts or 1) if is_expert else [""]
                    yield from [(f"{prefix}{before}{expert}{after}", shape) for expert in experts]


def _placed(shown: Collection[str], used: dict[str, Block], is_single: bool) -> list[str]:
    """Returns a layer's block for each place: the one that its tensors show, or else the model's least usual."""
    placed = []
    for place in ("mixer", "mlp"):
        choices = [name for name, block in used.items() if block.place == place]
        placed += [name for name in choices if name in shown][:1] or ([] if is_single else choices[-1:])
    return (placed[:1] or ["attention"]) if is_single else placed
