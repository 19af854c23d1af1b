"""Finds the LoRA adapter among the weights of any checkpoint, and the config that goes with it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ckpttool.containers.text import read_json
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import DamagedError, UsageError, damaged
from ckpttool.core.findings import Code, some_of
from ckpttool.core.tensors import Kind, Role, Tensor
from ckpttool.formats.base import Place
from ckpttool.formats.common.lora import CONFIG
from ckpttool.formats.common.lora.config import Config, refusal, unhandled_kind
from ckpttool.formats.common.lora.faults import factor_faults, is_empty
from ckpttool.formats.plan import Request
from ckpttool.mapping.lora import as_saved, bare, belongs_to_lora, copy_named, factor_named, in_base, magnitude_named
from ckpttool.mapping.tables import usual_names
from ckpttool.training.settings import Settings


class LoraSettings(Settings, frozen=True):
    """All but `adapter` override the adapter's config."""

    adapter: str | None = None
    lora_alpha: float | None = None
    use_rslora: bool | None = None
    fan_in_fan_out: bool | None = None


# The last two are verl's, and the last has little more than the rank and alpha.
_CONFIG_FILES = (CONFIG, f"lora_adapter/{CONFIG}", "lora_train_meta.json")
_KINDS_BY_NAME = {"lora_E": "AdaLoRA", "trainable_tokens_": "trainable tokens"}


@dataclass(frozen=True)
class Lora:
    arrays: Mapping[str, Array]
    """What an adapter file holds, under its names less peft's prefix."""
    frozen: Mapping[str, Array]
    """Those weights of the base that the checkpoint holds too, under the base's names."""
    config: Config
    assumptions: tuple[str, ...]


def lora_in(source: Checkpoint, place: Place, request: Request) -> Lora:
    weights = {bare(name): weight for name, weight in source.role(Role.MODEL).items()}
    config, origin = recorded_config(place, request)
    _refuse_other_kinds(weights, config)
    if len(weights) < len(source.role(Role.MODEL)):
        raise UsageError("the checkpoint holds several models, whose tensors would share their names in one adapter")
    given = LoraSettings.decode(request.settings).stated()
    adapter = _chosen_adapter(weights, given.pop("adapter", None))
    config = {**config, **{key: int(v) if type(v) is float and v.is_integer() else v for key, v in given.items()}}
    if config.get("lora_alpha") is None:
        raise UsageError(
            f"no tensor records LoRA's alpha, and there is no {CONFIG} with it; give that file with --config FILE, "
            "or the value with --set lora_alpha=N"
        )
    arrays, frozen, copied = _divided(weights, adapter, config)
    if is_empty(arrays):
        raise damaged(Code.TENSOR_MISSING, "the LoRA factors were saved without their values", place.folder.path)
    if faults := list(factor_faults(arrays, config, place.folder.path)):
        if request.config and all(fault.code is Code.LAYOUT_MISMATCH for fault in faults):
            raise UsageError(f"--config is another adapter's: {faults[0]}")
        raise DamagedError(*faults)
    assumptions = [f"the adapter's settings are those of {origin}"] if origin and source.format != "peft" else []
    if "peft_type" not in config:
        config = _described(arrays, copied) | config
        assumptions.append(f"every module has alpha {config['lora_alpha']}, and use_rslora is {config['use_rslora']}")
    return Lora(arrays, frozen, config, tuple(assumptions))


def recorded_config(place: Place, request: Request) -> tuple[Config, str | None]:
    """Returns the adapter's config, and its file unless `--config` gave it."""
    if request.config is not None and {"peft_type", "lora_alpha"} & request.config.keys():
        return request.config, None
    folders = [folder for folder in (place.folder, place.run) if folder]
    files = [folder.find(name) for name in _CONFIG_FILES for folder in folders]
    if not any(files) and not (place.file or place.run):  # the engine's folder within a trainer's
        files = [place.folder.parent.find(CONFIG)]
    if file := next(filter(None, files), None):
        return read_json(file), file.path
    return {}, None


def _refuse_other_kinds(names: Iterable[str], config: Config) -> None:
    if kind := unhandled_kind(config):
        raise refusal(kind)
    for name in names:
        kind = next((kind for word, kind in _KINDS_BY_NAME.items() if f".{word}" in name), None)
        if kind or (belongs_to_lora(name) and not (factor_named(name) or magnitude_named(name))):
            raise refusal(f"{kind or 'more than two factors under peft names'} ({name})")


def _chosen_adapter(names: Iterable[str], wanted: str | None) -> str | None:
    found = {factor.adapter for factor in map(factor_named, names) if factor}
    if not found:
        raise UsageError("the checkpoint holds no LoRA adapter: no tensor is named lora_A or lora_B")
    if wanted is None and len(found) == 1:
        return found.pop()
    if wanted is None or wanted not in found:
        listed = some_of(sorted(name or "one without a name" for name in found))
        raise UsageError(f"the checkpoint's adapters are: {listed}; choose one with --set adapter=NAME")
    return wanted


def _divided(
    weights: Mapping[str, Tensor], adapter: str | None, config: Config
) -> tuple[dict[str, Array], dict[str, Array], list[str]]:
    """Returns the adapter's tensors, the base's, and the modules of which the adapter has a trained copy."""
    factors = {name: f for name in weights if (f := factor_named(name)) and f.adapter == adapter}
    targeted, biases = {factor.module: factor.of_embedding for factor in factors.values()}, config.get("bias")

    def is_saved(name: str, weight: Tensor) -> bool:
        module, _, leaf = in_base(name).rpartition(".")
        if leaf == "bias" and (biases == "all" or (biases == "lora_only" and module in targeted)):
            return True
        # peft keeps a targeted embedding, since such runs tend to resize it.
        is_by_token = name.endswith(".base_layer.weight") and usual_names.PLAIN_BY_TOKEN.fullmatch(in_base(name))
        is_embedding = targeted.get(module) or (module in targeted and is_by_token)
        return adapter is None or weight.kind is Kind.TRAINED or bool(is_embedding and weight.array.size)

    arrays, frozen, copied = {}, {}, {}
    for name, weight in weights.items():
        if name in factors:
            arrays[factors[name].saved_name] = weight.array
        elif magnitude := magnitude_named(name):
            if magnitude[1] == adapter:
                arrays[as_saved(name)] = weight.array
        elif copy := copy_named(name):
            if copy[1] == (adapter or copy[1]):
                arrays[f"{copy[0]}.{copy[2]}"], copied[copy[0]] = weight.array, True
        elif not factor_named(name) and ".original_module." not in name:
            if is_saved(name, weight):
                arrays[name] = weight.array
            elif weight.is_parameter and weight.array.size and not _is_packed(weight):
                frozen[in_base(name)] = weight.array
    return arrays, frozen, list(copied)


def _is_packed(weight: Tensor) -> bool:
    """For FSDP and ZeRO-3, bitsandbytes keeps its 4-bit codes as one column of a floating-point type."""
    return weight.dtype.itemsize == 1 or weight.shape[1:] == (1,)


def _described(arrays: Mapping[str, Array], copied: list[str]) -> dict[str, Any]:
    """Returns all of a config that the tensors tell."""
    ranks = {f.module: a.shape[0] for name, a in arrays.items() if (f := factor_named(name)) and f.letter == "A"}
    for module in (module for module in ranks if module != in_base(module) or module.endswith(".experts")):
        raise UsageError(f"no tensor tells which parameter of {module} is adapted; give {CONFIG} with --config FILE")
    ((usual, _),) = Counter(ranks.values()).most_common(1)
    return {
        "peft_type": "LORA",
        "base_model_name_or_path": None,
        "r": usual,
        "rank_pattern": {module: rank for module, rank in ranks.items() if rank != usual},
        "target_modules": list(ranks),
        "modules_to_save": copied or None,
        "use_rslora": False,
    } | ({"use_dora": True} if any(map(magnitude_named, arrays)) else {})
