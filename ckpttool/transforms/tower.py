"""Takes one tower of a model as a model of its own, with its config, for `--tower`."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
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
from ckpttool.mapping.classes.braces import expanded
from ckpttool.mapping.classes.rules import Config, template_of
from ckpttool.mapping.classes.table import ModelClass, bare_name, classes_of, is_bare, one_of_each, with_siblings
from ckpttool.mapping.hf_config import config_of, family_of
from ckpttool.mapping.lora import has_lora
from ckpttool.transforms.base import Transform
from ckpttool.transforms.names import only

_SECTION = "_config"
_INHERITED = ("dtype", "torch_dtype", "transformers_version")
_OF_TEXT = ("bos_token_id", "eos_token_id", "pad_token_id")
_DEEPEST_MODULE = 3
_INSTEAD = "--include and --rename take any part"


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
        kind, names = _placed(self.name, _towers(whole or {}), model.weights)
        label, is_headless = kind.name, _lacks_its_head(kind, section, names.values())
        gaps = list(_gaps(kind, section, names.values(), is_headless))
        if is_headless:
            label, names = self._bare(kind), {old: new.removeprefix(f"{kind.prefix}.") for old, new in names.items()}
        tower = only(names, model)

        inherited = (*_INHERITED, *(_OF_TEXT if HEAD in kind.templates and not is_headless else ()))
        config = {**section, "architectures": [label]}
        config |= {key: own for key, own in (whole or {}).items() if key in inherited and section.get(key) is None}
        if head := tower.weights.get(HEAD):
            config["tie_word_embeddings"] = head.alias_of is not None
        share = f"{len(names)} of the model's {len(model.weights)} weights"
        notes = (*checkpoint.assumptions, f"the {self.name} tower is a {label}, with {share}", *gaps)
        state = replace(checkpoint.state, parameters=tower.parameters, model_config=config)
        return replace(checkpoint, tensors=tower.tensors, state=state, names_from=PLAIN_EXPORT, assumptions=notes)

    def answered(self, request: Request) -> Request:
        return replace(request, config=None, has_new_values=True)

    def _bare(self, kind: ModelClass) -> str:
        others = (own.name for own in with_siblings(kind.model_type) if is_bare({"architectures": [own.name]}))
        if not (name := bare_name(kind.model_type) or next(others, None)):
            raise UnsupportedError(f"--tower {self.name}: it lacks the head of a {kind.name}; {_INSTEAD}")
        return name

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


def _needed(kind: ModelClass, config: Config) -> set[str]:
    """Returns the weights outside the layers that `from_pretrained` makes up if the files lack them."""
    given = {*(alias for alias, _ in kind.tied(config, surely=True)), *kind.unsaved, *expanded(kind.buffers)}
    return {own for own in kind.templates - given if "#" not in own and not own.endswith("bias")}


def _lacks_its_head(kind: ModelClass, config: Config, names: Collection[str]) -> bool:
    base = f"{kind.prefix}."
    return all(name.startswith(base) for name in names) and any(not n.startswith(base) for n in _needed(kind, config))


def _gaps(kind: ModelClass, config: Config, names: Collection[str], is_headless: bool) -> Iterator[str]:
    """Names what the class has and the tower lacks. A model may build its tower without a pooler, for one.

    Layers differ with the config, so in them only the weights and buffers of the tower's own modules count.
    """
    held = {template_of(kind.as_today(name)) for name in one_of_each(names)}
    modules = {own for name in held for own in accumulate(f"{word}." for word in name.split(".")[:-1])}
    buffers = set(expanded(kind.buffers))
    begun = (own for own in kind.templates if "#" in own and f"{own.rpartition('.')[0]}." in modules)
    wanted = {own for own in begun if own.endswith(".weight") or own in buffers}
    wanted |= {own for own in buffers if "#" not in own and not own.endswith("bias")}
    wanted -= {*kind.unsaved, *(alias for alias, _ in kind.tied(config, surely=True))}
    off = {key.rpartition("_")[2] for key, value in config.items() if value is False}  # as `vision_use_head`
    absent = {own for own in (_needed(kind, config) | wanted) - held if own.split(".")[0] not in off}
    absent = {own for own in absent if own.startswith(f"{kind.prefix}.") or not is_headless}
    for lacking, fate in (absent - buffers, "starts it at random"), (absent & buffers, "makes that buffer anew"):
        if lacking:
            yield f"the tower has no {some_of(sorted(lacking))}; where its config calls for that, transformers {fate}"


def _placed(tower: str, towers: Mapping[str, Config], weights: Collection[str]) -> tuple[ModelClass, dict[str, str]]:
    """Finds the class and the module that explain most tensors. Returns that class, and their names in it."""
    config, others = towers[tower], towers.keys() - {tower}
    # Two towers may be of one class, as in an encoder and a decoder, and then only their names tell them apart.
    theirs = tuple(f"{top}{other}." for other in others for top in ("", "model."))
    few = one_of_each(names := [name for name in weights if not name.startswith(theirs)])
    modules = {own for name in few for own in accumulate(f"{w}." for w in name.split(".")[:-1][:_DEEPEST_MODULE])}

    def moved(kind: ModelClass, module: str, prefix: str, among: Collection[str]) -> dict[str, str]:
        inside = {name: prefix + name.removeprefix(module) for name in among if name.startswith(module)}
        return inside | ({HEAD: HEAD} if inside and HEAD in among and HEAD in kind.templates else {})

    def fit(choice: tuple[ModelClass, str, str]) -> tuple[int, ...]:
        (kind, module, _), own = choice, moved(*choice, few).values()
        known, is_named = kind.count_known(own), tower in module
        is_anothers = not is_named and any(other in module.removeprefix("model.").partition(".")[0] for other in others)
        is_miscast = bool(config.get("is_decoder")) and kind.name.endswith("ForMaskedLM")
        is_whole = not _lacks_its_head(kind, config, own)
        return 0 if is_anothers else known, is_named, known - len(own), is_whole, not is_miscast, -len(kind.templates)

    model_type = str(config["model_type"])
    kinds = classes_of(model_type) or with_siblings(model_type)
    choices = [(k, m, p) for k, m in product(kinds, sorted(modules)) for p in _prefixes(k)]
    if not (best := max(choices, key=fit, default=None)) or not best[0].fits(moved(*best, few).values()):
        why = f"no module has the tensors of a {kinds[0].name}" if kinds else f"no class is known for {model_type}"
        raise UnsupportedError(f"--tower {tower}: {why}; {_INSTEAD}")
    return best[0], moved(*best, names)


def _prefixes(kind: ModelClass) -> list[str]:
    """Lists the modules in which a class may hold what the whole model has as its tower."""
    outermost = {own.partition(".")[0] for own in kind.templates}
    wraps = outermost if len(outermost) == 1 else ()
    return ["", *(f"{module}." for module in dict.fromkeys(["model", kind.prefix, *wraps]))]
