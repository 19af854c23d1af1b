"""Works out which weight each pair of LoRA factors changes, and by what: `scale * (B @ A)`, as a lazy array."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations

from ckpttool.core.arrays.generated import product
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.reshaping import reshape
from ckpttool.core.arrays.views import narrow, permute, select, stack
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.grouping import collected
from ckpttool.formats.common.lora.config import Config, parameters_targeted_in, rank_of, scale_of
from ckpttool.formats.common.lora.extract import Lora
from ckpttool.mapping.catalog import builtin
from ckpttool.mapping.classes.braces import expanded
from ckpttool.mapping.classes.loaded import Loaded
from ckpttool.mapping.classes.order import in_module_order
from ckpttool.mapping.classes.rules import template_of
from ckpttool.mapping.lora import MAGNITUDE, Factor, factor_named, in_base
from ckpttool.mapping.tables import usual_names

_FIRST_TO_TURN_EXPERTS = (0, 19, 0)


@dataclass(frozen=True)
class Update:
    name: str
    """The weight's, in the base."""
    product: Array
    scale: float
    magnitude: Array | None = None
    """Under DoRA, the norm that the weights of each output are given."""
    is_transposed: bool = False
    """The weight is `[in, out]`."""


@dataclass(frozen=True)
class _Pair:
    factor: Factor
    a: Array
    b: Array

    def fits(self, weight: Array, is_transposed: bool) -> bool:
        sides = (self.b.shape[0], self.a.shape[1])
        return weight.shape[-2:] == (sides[::-1] if is_transposed else sides)


def required(name: str, base: Loaded) -> str:
    if found := base.find(name):
        return found
    raise UsageError(f"--base is another model, or names its tensors differently: it has no {name}")


def updates(lora: Lora, base: Loaded) -> Iterator[Update]:
    firsts = ((f, a) for name, a in lora.arrays.items() if (f := factor_named(name)) and f.letter == "A")
    pairs = (_Pair(factor, a, lora.arrays[factor.partner.saved_name]) for factor, a in firsts)
    for module, own in collected((in_base(pair.factor.module), pair) for pair in pairs).items():
        if any(len(pair.a.shape) != 2 or len(pair.b.shape) != 2 for pair in own):
            raise UnsupportedError(f"{module} has LoRA on a convolution, which ckpttool does not merge")
        if any(pair.a.shape[0] != pair.b.shape[1] for pair in own):
            raise UsageError(f"the two factors of {module} differ in their rank")
        if targets := sorted(filter(base.find, parameters_targeted_in(lora.config, module))):
            yield from _of_parameters(own, targets, lora.config, base)
        else:
            yield from (_of_layer(pair, lora, base) for pair in own)


def _of_layer(pair: _Pair, lora: Lora, base: Loaded) -> Update:
    module = pair.factor.module
    name = required(f"{module}.weight", base)
    is_transposed = pair.factor.of_embedding or _is_conv1d(module, lora.config, base)
    scale, magnitude = scale_of(lora.config, module, pair.a.shape[0]), lora.arrays.get(f"{module}.{MAGNITUDE}")
    return Update(name, _product(pair.a, pair.b, is_transposed), scale, magnitude, is_transposed)


def _is_conv1d(module: str, adapter: Config, base: Loaded) -> bool:
    """peft overrules `fan_in_fan_out` by the layer's class, and a square weight would not show the mistake."""
    if base.kind and base.kind.knows(weight := f"{module}.weight"):
        return template_of(weight) in expanded(base.kind.conv1d)
    return bool(adapter.get("fan_in_fan_out")) and base.config.get("model_type") not in builtin().families


def _of_parameters(pairs: list[_Pair], targets: list[str], adapter: Config, base: Loaded) -> Iterator[Update]:
    """peft wraps a module once for each targeted parameter, the first innermost. No name says which is which."""
    pairs = sorted(pairs, key=lambda pair: -len(pair.factor.module))
    weights = {target: base[required(target, base)] for target in targets}
    known = in_module_order(targets, base.kind, 5) if base.kind else []
    orders = [known] if known else permutations(targets) if len(targets) <= 4 else []
    fitting = [
        (tuple(order), is_transposed)
        for order in orders
        for is_transposed in (False, True)
        if _all_fit(pairs, {target: weights[target] for target in order}, is_transposed, adapter)
    ]
    if not fitting:
        raise UsageError(f"--base is another model: the adapter's factors do not fit {some_of(targets)}")
    if len({order for order, _ in fitting}) > 1:
        raise UnsupportedError(f"the adapter's factors fit {some_of(targets)} in several orders, so peft must merge")
    order, is_transposed = fitting[0][0], fitting[0][1] if len(fitting) == 1 else _took_as_transposed(adapter, base)
    for pair, target in zip(pairs, order, strict=True):
        shape = weights[target].shape
        update = _stacked(pair, shape[0], is_transposed) if len(shape) == 3 else product(pair.b, pair.a)
        yield Update(required(target, base), update, scale_of(adapter, target, rank_of(adapter, target)))


def _all_fit(pairs: Sequence[_Pair], weights: Mapping[str, Array], is_transposed: bool, adapter: Config) -> bool:
    def fits(pair: _Pair, target: str) -> bool:
        weight, is_stacked = weights[target], len(weights[target].shape) == 3
        has_rank = pair.a.shape[0] / (weight.shape[0] or 1 if is_stacked else 1) == rank_of(adapter, target)
        return len(weight.shape) in (2, 3) and has_rank and pair.fits(weight, is_transposed and is_stacked)

    return len(pairs) == len(weights) and all(map(fits, pairs, weights))


def _took_as_transposed(adapter: Config, base: Loaded) -> bool:
    """Decides for square experts. peft once took all as `[in, out]`, and now only those that say so."""
    version = tuple(map(int, re.findall(r"\d+", str(adapter.get("peft_version")))[:3]))
    says_so = base.config.get("model_type") in usual_names.EXPERTS_SAID_TRANSPOSED
    if version == _FIRST_TO_TURN_EXPERTS:  # that release had it the wrong way round
        return not says_so
    return says_so or version < _FIRST_TO_TURN_EXPERTS


def _stacked(pair: _Pair, experts: int, is_transposed: bool) -> Array:
    """`A` has the rows of one expert after those of another, and `B` has the experts' columns in turn."""
    rank = pair.a.shape[0] // experts
    b = reshape(pair.b, (pair.b.shape[0], rank, experts))
    factors = ((narrow(pair.a, 0, e * rank, (e + 1) * rank), select(b, 2, e)) for e in range(experts))
    return stack([_product(*own, is_transposed) for own in factors])


def _product(a: Array, b: Array, is_transposed: bool) -> Array:
    return product(permute(a, (1, 0)), permute(b, (1, 0))) if is_transposed else product(b, a)
