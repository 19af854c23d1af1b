"""Gives a model another number of tokens, for `--resize-vocab`. Masters and moments follow their weight."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ckpttool.core.arrays.casting import cast
from ckpttool.core.arrays.generated import mean_repeated
from ckpttool.core.arrays.lazy import Array, zeros
from ckpttool.core.arrays.tiling import concatenate
from ckpttool.core.arrays.views import narrow
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.state import Edit, Part
from ckpttool.core.tensors import Role, Tensor
from ckpttool.formats.plan import Request
from ckpttool.formats.registry import format_of
from ckpttool.mapping.classes.rules import Config, setting
from ckpttool.mapping.lora import has_lora
from ckpttool.mapping.tables import usual_names
from ckpttool.mapping.wrappers import unwrapped
from ckpttool.training.optimizers.registry import moment_of
from ckpttool.transforms.base import Transform
from ckpttool.transforms.cast import master_of

_SIZE, _TEXT = "vocab_size", "text_config"
_OF_ONE_SIDE = ("decoder_vocab_size", "src_vocab_size", "tgt_vocab_size")
_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")
_IN_A_LAYER = re.compile(r"\.\d+\.")


@dataclass(frozen=True)
class ResizeVocabulary(Transform):
    """A new token starts as the mean of the others, which barely moves the model's predictions, with no moments."""

    tokens: int
    request: Request
    edits_parts = frozenset({Part.WEIGHTS, Part.OPTIMIZER})

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        if self.tokens < 1:
            raise UsageError("--resize-vocab must be at least 1")
        format_of(checkpoint).require_unquantised(checkpoint)
        config = self.request.config or checkpoint.state.model_config or {}
        said = setting(config, f"{_TEXT}.{_SIZE}") or config.get(_SIZE)
        tables, rows = _tables(checkpoint, said)
        real = next(iter(tables.values())).true_rows or min(said or rows, rows)
        if self.tokens < real and not self.request.allows_loss("vocab"):
            raise UsageError(
                f"--resize-vocab {self.tokens} would cut trained rows from {real}; --allow-loss vocab accepts that. "
                "If the last rows are padding, --config FILE gives the real size"
            )
        for section in config, config.get(_TEXT) or {}:
            _require_special_tokens(section, self.tokens, real)
        # Padding has been trained too, so what the new tokens do not take of it stays.
        length = rows if real <= self.tokens <= rows else self.tokens
        if self.request.weights_only:
            checkpoint = replace(checkpoint, tensors=_without_slots(checkpoint.tensors))
        tensors = dict(checkpoint.tensors)
        for name, weight in sorted(tables.items(), key=lambda item: item[1].alias_of is not None):
            for own in (t for t in checkpoint.tensors.values() if t.name == name and t.role != Role.EXTRA):
                if own.alias_of in tables:
                    array = tensors[replace(own, name=own.alias_of or name).key].array
                else:
                    array = self._resized(own, weight, master_of(weight, checkpoint), weight.shape.index(rows), real)
                    array = _with_padding(array, own.array, weight.shape.index(rows), length)
                tensors[own.key] = replace(own, array=array, replicas=(), true_rows=own.true_rows and self.tokens)
        start = "new rows are the mean of the old ones, and the tokenizer is left as it is"
        edit = Edit("vocabulary", real, self.tokens, f"{some_of(tables)}; {start}" if self.tokens > real else "")
        state = replace(checkpoint.state, model_config=self._configured(checkpoint.state.model_config))
        resized = replace(checkpoint, tensors=tensors, state=state, edits=(*checkpoint.edits, edit))
        return format_of(checkpoint).with_vocabulary(resized, self.tokens)

    def answered(self, request: Request) -> Request:
        return replace(request, config=self._configured(request.config), has_new_values=True)

    def _resized(self, own: Tensor, weight: Tensor, master: Tensor, axis: int, real: int) -> Array:
        is_weight = own.role in (Role.MODEL, Role.MASTER)
        if not (own.shape == weight.shape and own.dtype.itemsize > 1 and (is_weight or moment_of(own.role))):
            remedy = "" if is_weight else "; --weights-only leaves the optimizer out"
            raise UnsupportedError(f"--resize-vocab cannot tell what {own.key} has for a new token{remedy}")
        kept = narrow(own.array, axis, 0, min(real, self.tokens))
        if (count := self.tokens - real) <= 0:
            return kept
        mean = mean_repeated(narrow(master.array, axis, 0, real), axis, count, weight.dtype)
        # A master that its weight holds exactly rounds to it under any rule.
        return concatenate([kept, cast(mean, own.dtype) if is_weight else zeros(own.dtype, mean.shape)], axis)

    def _configured(self, config: Config | None) -> Config | None:
        size = {_SIZE: self.tokens}
        if config and isinstance(config.get(_TEXT), Mapping):
            return {**config, **(size if _SIZE in config else {}), _TEXT: {**config[_TEXT], **size}}
        if not config:
            return config
        # An encoder and a decoder each state the size, and their tables were resized if it was the same.
        sections = {key: own for key, own in config.items() if isinstance(own, Mapping) and own.get(_SIZE)}
        old = config.get(_SIZE) or max((own[_SIZE] for own in sections.values()), default=None)
        changed: dict[str, object] = {key: {**own, **size} for key, own in sections.items() if own[_SIZE] == old}
        changed |= {key: self.tokens for key in _OF_ONE_SIDE if old and config.get(key) == old}
        return {**config, **(size if _SIZE in config or not sections else {}), **changed}


def _require_special_tokens(config: Config, tokens: int, real: int) -> None:
    for key in _SPECIAL_TOKENS:
        ids = own if isinstance(own := config.get(key), list) else [own]
        for cut in (token for token in ids if isinstance(token, int) and tokens <= token < real):
            raise UsageError(f"--resize-vocab {tokens} would cut the config's {key}, {cut}; --config FILE gives others")


def _without_slots(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: own for key, own in tensors.items() if own.role in (Role.MODEL, Role.MASTER)}


def _with_padding(array: Array, stored: Array, axis: int, length: int) -> Array:
    tokens = array.shape[axis]
    return concatenate([array, narrow(stored, axis, tokens, length)], axis) if tokens < length else array


def _tables(checkpoint: Checkpoint, said: int | None) -> tuple[dict[str, Tensor], int]:
    """Returns the weights that have a row for each token, the embedding first, and the number of those rows."""
    weights = checkpoint.role(Role.MODEL)
    if has_lora(weights):
        raise UsageError("--resize-vocab takes a whole model; add --merge-lora")
    embeddings = [w for n, w in weights.items() if usual_names.TOKEN_EMBEDDING.fullmatch(unwrapped(n)) and w.shape]
    if not embeddings:
        raise UnsupportedError(f"--resize-vocab finds no token embedding among {some_of(weights)}")
    embedding = max(embeddings, key=lambda weight: (weight.shape[0] == said, weight.shape[0]))
    rows = embedding.shape[0]
    alike = {name: w for name, w in weights.items() if rows in w.shape and not usual_names.BY_POSITION.search(name)}
    tables = {embedding.name: embedding} | {
        name: weight
        for name, weight in alike.items()
        if weight in embeddings or usual_names.TOKEN_HEAD.fullmatch(unwrapped(name))
    }
    # Only in a toy is the vocabulary as large as a layer is wide.
    is_telling = rows not in embedding.shape[1:] and sum(bool(_IN_A_LAYER.search(n)) for n in alike.keys() - tables) < 2
    others = [key for key, t in checkpoint.tensors.items() if t.role == Role.EXTRA and t.shape == embedding.shape]
    if unknown := [*(name for name in alike if name not in tables and is_telling), *others]:
        raise UnsupportedError(f"--resize-vocab cannot tell whether {some_of(unknown)} has a row for each token")
    return tables, rows
