"""Takes one tower of a model as a model of its own, with its config, for `--tower`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, product

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.state import Part
from ckpttool.formats.common.own_names import under_target_names
from ckpttool.formats.common.translation import neutral_model
from ckpttool.formats.plan import Request
from ckpttool.formats.registry import PLAIN_EXPORT, format_of, namer_of
from ckpttool.mapping.architecture import HEAD
from ckpttool.mapping.classes.rules import Config
from ckpttool.mapping.classes.table import ModelClass, classes_of, one_of_each
from ckpttool.mapping.hf_config import config_of, family_of
from ckpttool.mapping.lora import has_lora
from ckpttool.transforms.base import Transform
from ckpttool.transforms.names import only

_SECTION = "_config"
_INHERITED = ("dtype", "torch_dtype", "transformers_version")
_OF_TEXT = ("bos_token_id", "eos_token_id", "pad_token_id")
_DEEPEST_MODULE = 3


@dataclass(frozen=True)
class Tower(Transform):
    """A tower is a section of the model's config, such as `vision_config`. Its class tells which tensors it has."""

    name: str
    request: Request
    edits_parts = frozenset({Part.WEIGHTS, Part.OPTIMIZER})

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        format_of(checkpoint).require_unquantised(checkpoint)
        request = replace(self.request, like=None, to=None)
        model = neutral_model(namer_of(checkpoint), checkpoint, request)
        if has_lora(model.weights):
            raise UsageError("--tower takes a whole model; add --merge-lora")
        whole = config_of(model, family_of(model, request.catalog)) if model.architecture else model.config
        section, model = self._section(whole or {}), under_target_names(model, request)
        # Two towers may be of one class, as in an encoder and a decoder, and then only their names tell them apart.
        others = tuple(
            f"{top}{other}." for other in _towers(whole or {}) if other != self.name for top in ("", "model.")
        )
        candidates = [name for name in model.weights if not name.startswith(others)]
        kind, names = _placed(self.name, str(section["model_type"]), candidates)
        tower = only(names, model)

        inherited = (*_INHERITED, *(_OF_TEXT if HEAD in kind.templates else ()))
        config = {**section, "architectures": [kind.name]}
        config |= {key: own for key, own in (whole or {}).items() if key in inherited and section.get(key) is None}
        if head := tower.weights.get(HEAD):
            config["tie_word_embeddings"] = head.alias_of is not None
        share = f"{len(names)} of the model's {len(model.weights)} weights"
        notes = (*checkpoint.assumptions, f"the {self.name} tower is a {kind.name}, with {share}")
        state = replace(checkpoint.state, parameters=tower.parameters, model_config=config)
        return replace(checkpoint, tensors=tower.tensors, state=state, names_from=PLAIN_EXPORT, assumptions=notes)

    def answered(self, request: Request) -> Request:
        return replace(request, config=None, has_new_values=True)

    def _section(self, config: Config) -> Config:
        if not config:
            raise UsageError("--tower needs to know the model; give its Hugging Face config with --config FILE")
        if self.name not in (towers := _towers(config)):
            has = f"its towers are {some_of(towers, 8)}" if towers else "it has no towers"
            raise UsageError(f"--tower {self.name}: the model is a {config.get('model_type')}, and {has}")
        return towers[self.name]


def _towers(config: Config) -> dict[str, Config]:
    sections = (item for item in config.items() if isinstance(item[1], Mapping) and item[1].get("model_type"))
    return {key.removesuffix(_SECTION): section for key, section in sections}


def _placed(tower: str, model_type: str, names: Collection[str]) -> tuple[ModelClass, dict[str, str]]:
    """Finds the class and the module that explain most tensors. Returns that class, and their names in it."""
    few = one_of_each(names)
    modules = {own for name in few for own in accumulate(f"{w}." for w in name.split(".")[:-1][:_DEEPEST_MODULE])}

    def moved(kind: ModelClass, module: str, prefix: str, among: Collection[str]) -> dict[str, str]:
        inside = {name: prefix + name.removeprefix(module) for name in among if name.startswith(module)}
        return inside | ({HEAD: HEAD} if inside and HEAD in among and HEAD in kind.templates else {})

    def fit(choice: tuple[ModelClass, str, str]) -> tuple[int, int]:
        return choice[0].count_known(moved(*choice, few).values()), -len(choice[0].templates)

    kinds = classes_of(model_type)
    choices = [(k, m, p) for k, m in product(kinds, sorted(modules)) for p in ("", "model.", f"{k.prefix}.")]
    if not (best := max(choices, key=fit, default=None)) or not best[0].fits(moved(*best, few).values()):
        why = f"no module has the tensors of a {kinds[0].name}" if kinds else f"no class is known for {model_type}"
        raise UnsupportedError(f"--tower {tower}: {why}; --include and --rename take any part")
    return best[0], moved(*best, names)
