"""Lists the keys that each writer takes with `--set`, from the structs that it decodes them into."""

from __future__ import annotations

from ckpttool.formats.common.dcp_store.sharding import MeshSettings
from ckpttool.formats.common.lora.extract import LoraSettings
from ckpttool.formats.dcp.convert.translator import JobSettings, TitanSettings
from ckpttool.formats.deepspeed.write import settings as deepspeed
from ckpttool.formats.fsdp.lay_out import GridSettings
from ckpttool.formats.hf.translator import ShardSettings
from ckpttool.formats.megatron.write import options as megatron
from ckpttool.formats.nanotron.write import target as nanotron
from ckpttool.mapping.mtp import MTP_KEY
from ckpttool.training.settings import Settings

_RESHARDS: dict[str, type[Settings]] = {
    "dcp": MeshSettings,
    "torch_checkpointing": MeshSettings,
    "megatron": megatron.ReshardSettings,
    "deepspeed": deepspeed.ZeroSettings,
    "nanotron": nanotron.ReshardSettings,
    "fsdp": GridSettings,
}
_CONVERSIONS: dict[str, type[Settings]] = {
    "dcp": JobSettings,
    "torchtitan": TitanSettings,
    "torch_checkpointing": TitanSettings,
    "megatron": megatron.ConvertSettings,
    "deepspeed": deepspeed.ConvertSettings,
    "nanotron": nanotron.ConvertSettings,
    "fsdp": GridSettings,
    "trainer": ShardSettings,
    "hf": ShardSettings,
    "peft": LoraSettings,
}
_BEFORE_THE_WRITER = {"dcp": [MTP_KEY, "trainer"], "deepspeed": [MTP_KEY, "trainer"], "peft": []}


def set_keys(converts: bool) -> dict[str, list[str]]:
    """Returns them by format: those of a conversion to it, or of a reshard."""
    return {
        name: sorted([*own.keys_by_field().values(), *(_BEFORE_THE_WRITER.get(name, [MTP_KEY]) if converts else ())])
        for name, own in (_CONVERSIONS if converts else _RESHARDS).items()
    }
