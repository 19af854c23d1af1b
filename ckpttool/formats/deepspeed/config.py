"""The entries of a saved `ds_config` that ckpttool reads, with DeepSpeed's defaults."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from msgspec import Struct

from ckpttool.containers.pickle.plain import plain
from ckpttool.containers.typed import typed
from ckpttool.core.errors import UnsupportedError

C = TypeVar("C", bound="SavedLayout")
Number = int | float
_UNSET = ("None", "False", "'auto'")


class Precision(Struct, frozen=True):
    enabled: bool = False
    loss_scale: Number = 0
    loss_scale_window: int = 1000
    min_loss_scale: Number = 1
    hysteresis: int = 2
    consecutive_hysteresis: bool = False


class Zero(Struct, frozen=True):
    stage: int | None = None
    sub_group_size: float | None = None
    round_robin_gradients: bool = False
    parameter_alignment: bool = False
    mics_shard_size: int = 0
    offload_optimizer: dict[str, Any] = {}


class TensorParallel(Struct, frozen=True):
    autotp_size: int = 0
    tp: dict[str, int] = {}


class Rates(Struct, frozen=True):
    """The `params` of the optimizer or of the scheduler. A list has one rate for each group."""

    lr: Number | None = None
    warmup_min_lr: Number | list[Number] = 0.0
    warmup_max_lr: Number | list[Number] | None = None
    warmup_num_steps: int = 1000
    warmup_min_ratio: Number = 0.0
    warmup_type: str = "log"
    total_num_steps: int | None = None
    cos_min_ratio: Number = 1e-4


class Choice(Struct, frozen=True):
    type: str = ""
    params: Rates = Rates()


class SavedLayout(Struct, frozen=True):
    """A reader decodes only these, so that no other entry can keep it from checking a checkpoint."""

    zero_optimization: Zero = Zero()
    bf16: Precision = Precision()
    fp16: Precision = Precision()
    tensor_parallel: TensorParallel = TensorParallel()
    use_data_before_expert_parallelism: bool = False


class Config(SavedLayout, frozen=True):
    train_batch_size: int | None = None
    train_micro_batch_size_per_gpu: int | None = None
    gradient_accumulation_steps: int | None = None
    gradient_clipping: Number | None = None
    data_types: dict[str, Any] = {}
    optimizer: Choice = Choice()
    scheduler: Choice = Choice()


def decoded(config: Any, kind: type[C], where: str = "the checkpoint") -> C:
    """A job that was given the path of its configuration saved only that path, and has the defaults here."""

    def refusal(cause: str) -> Exception:
        return UnsupportedError(f"a setting of ds_config in {where} is not understood: {cause}")

    return typed(_stated(plain(config)) if isinstance(config, Mapping) else {}, kind, refusal, strict=False)


def _stated(section: Any) -> Any:
    """Leaves out what is switched off, or was left for a launcher to fill in."""
    if not isinstance(section, dict):
        return section
    return {str(key): _stated(value) for key, value in section.items() if repr(value) not in _UNSET}
